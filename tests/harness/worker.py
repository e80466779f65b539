"""The plugin's worker, with windows for the tests to look through and faults to plant."""

import importlib.util
import json
import os
from pathlib import Path

import torch

from tests.harness import faults
from vllm_ascend_mtp import probe
from vllm_ascend_mtp.worker.worker import AscendWorker


class ObservedWorker(AscendWorker):
    def init_device(self):
        if fault := os.environ["PLANTED_FAULT"]:
            getattr(faults, fault)()
        super().init_device()

    def report(self, method, folder):
        answer = json.dumps(getattr(self, method)())
        Path(folder, str(torch.distributed.get_rank())).write_text(answer)

    def pid(self):
        return os.getpid()

    def can_import_triton(self):
        return importlib.util.find_spec("triton") is not None

    def builds(self):
        """How many graphs have been captured and how many frames compiled."""
        compiled = torch._dynamo.utils.counters["frames"]["total"]
        captured = len(self.model_runner.decode_step.graphs)
        if probe.attached is not None:
            captured = probe.attached.counts()["graph_captures"]
        return {"captured": captured, "compiled": compiled}

    def cache_entries(self):
        """How many tokens the first layer's cache has ever been given."""
        cache = self.model_runner.kv_caches[0].cpu()
        return int(cache.ne(0).any(dim=-1).sum())

    def cache_checksum(self):
        caches = self.model_runner.kv_caches
        return [int(cache.cpu().view(torch.int16).long().sum()) for cache in caches]
