"""The plugin's worker, with windows for the tests to look through and faults to plant."""

import importlib.util
import json
import os
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from tests.harness import faults
from vllm_ascend_mtp.attention import budget
from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.step import batch
from vllm_ascend_mtp.step.pipeline import Pipeline
from vllm_ascend_mtp.worker import probe
from vllm_ascend_mtp.worker.worker import AscendWorker


class ObservedWorker(AscendWorker):
    def init_device(self):
        if fault := os.environ["PLANTED_FAULT"]:
            getattr(faults, fault)()
        # So that a trial's prompts are some in the graphs and some not.
        self.vllm_config.additional_config.setdefault("graph_prefill_tokens", 24)
        # Of the others some are absorbed, and the rest read their context in several chunks.
        self.vllm_config.additional_config.setdefault("absorbed_prefill_tokens", 40)
        self.vllm_config.additional_config.setdefault("prefill_workspace_mib", 3)
        budget.EXCHANGE_IN_KEYS = 0  # Or DCP would absorb only beside far longer contexts.
        super().init_device()

    def compile_or_warm_up_model(self):
        times = super().compile_or_warm_up_model()
        if probe.attached is not None and (seed := os.environ.get("LATE_SEED")):
            runtime.native().run_late(int(seed))
        return times

    def report(self, method, folder):
        answer = json.dumps(getattr(self, method)())
        Path(folder, str(torch.distributed.get_rank())).write_text(answer)

    def pid(self):
        return os.getpid()

    def chip(self):
        return torch.npu.get_device_name()

    def physical_device(self):
        return int(os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")[self.device.index])

    def can_import_triton(self):
        return importlib.util.find_spec("triton") is not None

    def builds(self):
        """How many graphs have been captured and how many frames compiled."""
        compiled = torch._dynamo.utils.counters["frames"]["total"]
        captured = len(self.model_runner.pipeline.stages.graphs)
        if probe.attached is not None:
            captured = probe.attached.counts()["graph_captures"]
        return {"captured": captured, "compiled": compiled}

    def watch_steps(self, note):
        """Call `note(step, rows)` after each step's target, until `stop_watching`."""
        pipeline, ledger = self.model_runner.pipeline, self.model_runner.ledger

        def run_and_note(step):
            Pipeline.run_target(pipeline, step)
            before = ledger._read()
            note(step, pipeline.live_rows(step))
            for name, count in ledger._read().items():  # What the test spends is not the step's.
                ledger._before[name] += count - before[name]

        pipeline.run_target = run_and_note

    def stop_watching(self):
        del self.model_runner.pipeline.run_target

    def watch_drafts(self):
        """Note the first request's position and drafts in each decode step."""
        self.drafts = []

        def note(step, rows):
            if not step.holds_prefill:
                self.drafts.append((int(rows.positions[0, 0]), rows.input_ids[0, 1:].tolist()))

        self.watch_steps(note)

    def watched_drafts(self):
        self.stop_watching()
        return self.drafts

    def watch_draft_counts(self):
        self.mixes = set()

        def note(step, rows):
            if step.holds_prefill:
                drafts = step.batch.query_lens[~step.batch.is_prefilling] - 1
                self.mixes.add(tuple(sorted(set(drafts.tolist()))))

        self.watch_steps(note)

    def draft_counts_beside_prefills(self):
        return sorted(self.mixes)

    def watch_prompt(self, packed):
        """Note the next prompt's blocks. If `packed`, it gets no rows but its last."""
        pipeline, cut = self.model_runner.pipeline, batch.cut
        self._unpatch = partial(setattr, batch, "cut", cut)
        if packed:
            batch.cut = lambda leading, lens, width, max_rows: cut(leading, lens, width, len(lens))

        def note(step, rows):
            blocks = pipeline.cache.tables.on_host[step.batch.indices[0]].tolist()
            self._prompt = blocks, int(step.batch.leading[0]) + 1

        self.watch_steps(note)

    def watched_prompt(self):
        """Each cache's entries for it."""
        self._unpatch()
        self.stop_watching()
        blocks, length = self._prompt
        return {
            name: cache[torch.tensor(blocks)].cpu().flatten(0, 2)[:length].float().tolist()
            for name, cache in self.model_runner.kv_caches_by_layer.items()
        }

    def stop_zeroing(self):
        self.model_runner.pipeline.cache.zeroer.zero = lambda blocks: None

    def cache_entries(self):
        """How many tokens the first layer's cache has ever been given."""
        cache = self.model_runner.kv_caches[0].cpu()
        return int(cache.ne(0).any(dim=-1).sum())

    def cache_checksum(self):
        """Without block 0, which belongs to no request, and which padding may write to."""
        caches = [cache[1:] for cache in self.model_runner.kv_caches]
        return [int(cache.cpu().view(torch.int16).long().sum()) for cache in caches]

    def memory(self):
        """Bytes allocated now, and the most above that since the last call."""
        now, peak = torch.npu.memory_allocated(), torch.npu.max_memory_allocated()
        torch.npu.reset_peak_memory_stats()
        return {"allocated": now, "passing": peak - now}

    def load_model(self, **options):
        torch.npu.reset_peak_memory_stats()  # Or the start-up check's peak would count.
        super().load_model(**options)
        self._loaded = self.memory()

    def loading(self):
        """What loading needed, and the bytes of each layer's parameters by dtype."""
        layers = [Counter() for _ in self.model_runner.model.model.layers]
        for sizes, layer in zip(layers, self.model_runner.model.model.layers, strict=True):
            for parameter in layer.parameters():
                sizes[str(parameter.dtype)] += parameter.nbytes
        weights = self.model_runner.model_memory_usage
        return {"passing": self._loaded["passing"], "weights": weights, "layers": layers}

    def watch_operators(self):
        self._operators = Counter()
        runtime.native().set_observer(lambda name, *_: self._operators.update([name]))

    def watch_eager_passes(self):
        """Note the operators of each, which include those that fill the drafter's cache."""
        stages, self._passes = self.model_runner.pipeline.stages, []
        target = stages.target

        def run_and_note(rows, lengths, work, drafter):
            rows.logits.zero_()
            self.watch_operators()
            type(target).run_eagerly(target, rows, lengths, work, drafter)
            self._passes.append(
                {
                    "operators": self.watched_operators(),
                    "holds_decodes": not work.packed.batch.is_prefilling.all(),
                    "has_logits": bool(rows.logits.cpu().any()),
                    "replays_before": stages.graphs.replays,
                }
            )

        target.run_eagerly = run_and_note

    def watched_eager_passes(self):
        del self.model_runner.pipeline.stages.target.run_eagerly
        return self._passes

    def watched_operators(self):
        runtime.native().set_observer(None)
        return self._operators
