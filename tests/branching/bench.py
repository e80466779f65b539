"""The real scheduler and cache managers, driven as the engine drives them, on a make-believe model.

The worker writes into each cache slot what it was computed from, and checks every slot it reads.
"""

import json
import math
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from vllm import EngineArgs, SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.outputs import DraftTokenIds, LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from tests.branching import oracle

END, FORK, CHILD = 97, 98, 99
MODEL = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 100,
    "num_nextn_predict_layers": 1,
    "fork_token_id": FORK,
    "child_token_id": CHILD,
}
_folder = TemporaryDirectory()


def configure(drafts=0, **arguments):
    Path(_folder.name, "config.json").write_text(json.dumps(MODEL))
    if drafts:
        arguments["speculative_config"] = {"method": "mtp", "num_speculative_tokens": drafts}
    arguments = {"skip_tokenizer_init": True, "max_model_len": 4096} | arguments
    return EngineArgs(_folder.name, **arguments).create_engine_config()


_shared_config = cache(configure)


def babble(tokens):
    """A model whose next token depends on all before it. It says the child token, too."""
    roll = hash(tuple(tokens)) % 100
    return END if roll < 4 else FORK if roll < 20 else CHILD if roll < 22 else roll - 20


def scripted(prompt_length, root, children):
    """The root says `root`, and its nth child says `children[n]`."""

    def model(tokens):
        said = tokens[prompt_length:]
        if CHILD not in said:
            script = root
        else:
            script, said = (
                children[said[: said.index(CHILD)].count(FORK)],
                said[said.index(CHILD) + 1 :],
            )
        return script[len(said)] if len(said) < len(script) else 0

    return model


@dataclass
class Reply:
    chunks: list = field(default_factory=list)
    reason: str | None = None

    @property
    def tokens(self):
        return [token for chunk in self.chunks for token in chunk.new_token_ids]


@dataclass
class Row:
    tokens: list
    computed: int
    tables: list
    images: list
    prefill_length: int
    drafts: list = field(default_factory=list)
    state: list | None = None


class Worker:
    def __init__(self, model, block_size, drafts, accuracy, checks, aligned):
        self.model, self.block_size, self.drafts = model, block_size, drafts
        self.accuracy, self.checks, self.rng = accuracy, checks, random.Random(0)
        self.aligned = aligned
        self.rows, self.slots, self.states, self.images = {}, {}, {}, set()
        self.encoded, self.starts, self.rejected_forks = Counter(), [], 0

    def execute(self, step):
        for name in step.finished_req_ids | step.preempted_req_ids:
            self.rows.pop(name, None)
        self.images -= set(step.free_encoder_mm_hashes)
        for new in step.scheduled_new_reqs:
            tokens, tables = list(new.prefill_token_ids), list(map(list, new.block_ids))
            computed = new.num_computed_tokens
            self.rows[new.req_id] = Row(tokens, computed, tables, new.mm_features, len(tokens))
            self.starts.append((list(tokens), computed))
        cached = step.scheduled_cached_reqs
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, more in zip(self.rows[name].tables, blocks or (), strict=False):
                table += more
        for source, target in step.kv_cache_block_copies or ():
            for slot in range(self.block_size):
                self.slots[target, slot] = self.slots.get((source, slot))
        for name, indices in step.scheduled_encoder_inputs.items():
            images = [self.rows[name].images[index].identifier for index in indices]
            self.images.update(images)
            self.encoded.update(images)

        names, drafted = list(step.num_scheduled_tokens), step.scheduled_spec_decode_tokens
        sampled = [
            self._run(self.rows[name], count, len(drafted.get(name, ())))
            for name, count in step.num_scheduled_tokens.items()
        ]
        for row in (self.rows[name] for name in names if self.checks):
            for position in range(row.computed):
                assert self.slots[self._slot(row, position)] == self._entry(row, position)
        return ModelRunnerOutput(names, sampled, _logprobs(sampled, self.rng.randint(2, 4)))

    def _run(self, row, count, drafts):
        start, known = row.computed, len(row.tokens)
        row.computed += count - drafts
        if row.computed == known:
            row.tokens.append(self.model(row.tokens))
            for draft in row.drafts[:drafts]:
                if draft != row.tokens[-1]:
                    self.rejected_forks += draft == FORK
                    break
                row.tokens.append(self.model(row.tokens))
                row.computed += 1
            self._draft(row)
        if self.checks:
            self._write(row, start, start + count)
        return row.tokens[known:]

    def _draft(self, row):
        row.drafts = []
        for _ in range(self.drafts):
            right = self.rng.random() < self.accuracy
            row.drafts.append(self.model(row.tokens + row.drafts) if right else FORK)

    def _write(self, row, start, end):
        for position in range(start, end):
            entry = self._entry(row, position) if position < row.computed else "rejected"
            self.slots[self._slot(row, position)] = entry
        for image in row.images:
            where = image.mm_position
            if where.offset < end and start < where.offset + where.length:
                assert image.identifier in self.images
        for table in row.tables[1:]:
            self._write_states(row, table, start, end)

    def _write_states(self, row, table, start, end):
        """As vLLM's runner does: a step's states go to its last token's block and those after."""
        size = self.block_size
        if not self.aligned:
            assert not start or row.state == row.tokens[:start]
        elif row.state is None and start:
            assert self.states[table[(start - 1) // size]] == row.tokens[:start]
        row.state = row.tokens[: row.computed]
        if self.aligned:
            running = (end - 1) // size
            self.states |= dict.fromkeys(table[running : running + 1 + self.drafts], "draft")
            self.states[table[running]] = row.tokens[: min(end, row.computed)]
            boundary = row.computed // size * size
            if start < boundary and start >= row.prefill_length - 1:  # Accepted drafts crossed it.
                self.states[table[boundary // size - 1]] = row.tokens[:boundary]

    def _slot(self, row, position):
        return row.tables[0][position // self.block_size], position % self.block_size

    def _entry(self, row, position):
        """An MTP layer's entry depends on the next token too."""
        return row.tokens[: position + 1 + bool(self.drafts)]


def _logprobs(sampled, width):
    """A token's logprob is minus its id. Its runner-up is the child token."""
    tokens = np.array([token for tokens in sampled for token in tokens], np.int32)
    ids = np.full((len(tokens), width), CHILD, np.int32)
    ids[:, 0] = tokens
    starts = np.cumsum([0, *map(len, sampled)]).tolist()
    return LogprobsLists(ids, -ids.astype(np.float32), tokens + 1, starts)


class Bench:
    def __init__(
        self,
        model=babble,
        *,
        drafts=0,
        accuracy=0.7,
        overlapped=True,
        caching=False,
        recurrent=False,
        blocks=1000,
        block_size=4,
        slots=64,
        budget=4096,
        max_length=4096,
        image_room=0,
        checks=True,
        forking=(),
        graph_prefill_tokens=256,
        **scheduling,
    ):
        self.model, self.max_length = model, max_length
        self.forking = {"root_cache_threshold": 1, **dict(forking)}
        config = _shared_config(drafts, async_scheduling=overlapped, enable_prefix_caching=caching)
        config.additional_config = {
            "forking": self.forking,
            "graph_prefill_tokens": graph_prefill_tokens,
        }
        config.model_config.max_model_len = max_length
        config.cache_config.block_size, config.cache_config.num_gpu_blocks = block_size, blocks
        for name, value in {
            "max_num_seqs": slots + self.forking.get("child_overflow", 0),
            "max_num_batched_tokens": budget,
            "max_num_scheduled_tokens": budget,
            "scheduler_reserve_full_isl": True,
            "policy": "fcfs",
            "enable_chunked_prefill": True,
            "scheduler_cls": None,
            **scheduling,
        }.items():
            setattr(config.scheduler_config, name, value)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config,
            _cache_config(blocks, block_size, recurrent, caching, drafts),
            StructuredOutputManager(config),
            4096 if recurrent and not caching else block_size,
            include_finished_set=True,
            collect_stats=True,
        )
        self.scheduler.encoder_cache_manager = EncoderCacheManager(image_room)
        self.scheduler.max_num_encoder_input_tokens = image_room
        self.pool = self.scheduler.kv_cache_manager.block_pool
        init_none_hash(sha256)
        hasher = get_request_block_hasher(block_size, sha256, config.num_hash_lookahead_tokens)
        self._hasher = hasher if caching else None
        self._overlapped, self._in_flight = overlapped, deque()
        self.worker = Worker(model, block_size, drafts, accuracy, checks, aligned=caching)
        self.replies, self.reported_finished = defaultdict(Reply), []
        self.steps = self.preemptions = 0
        self.rows = []
        """How many each step would take in a graph."""

    def add(self, name, prompt, max_tokens=1000, images=(), priority=0, **options):
        """`images` are `(name, offset, length)`."""
        params = SamplingParams(max_tokens=max_tokens, **options)
        params.update_from_generation_config({}, END)
        features = [
            MultiModalFeatureSpec(None, "image", image, PlaceholderRange(*place))
            for image, *place in images
        ]
        request = Request(
            name,
            prompt,
            params,
            None,
            mm_features=features,
            priority=priority,
            block_hasher=self._hasher,
        )
        self.scheduler.add_request(request)

    def abort(self, names):
        return self.scheduler.finish_requests(names, RequestStatus.FINISHED_ABORTED)

    def step(self):
        scheduled = self.scheduler.schedule()
        self.steps += bool(scheduled.total_num_scheduled_tokens)
        self.preemptions += len(scheduled.preempted_req_ids)
        self._in_flight.append((scheduled, self.worker.execute(scheduled)))
        drafted, width = scheduled.scheduled_spec_decode_tokens, 1 + self.worker.drafts
        tokens = scheduled.num_scheduled_tokens.items()
        self.rows.append(
            sum(1 + math.ceil((n - 1 - len(drafted.get(name, ()))) / width) for name, n in tokens)
        )
        if len(self._in_flight) > self._overlapped:
            self._deliver(self.scheduler.update_from_output(*self._in_flight.popleft()))
        if not self._overlapped:
            names = list(scheduled.num_scheduled_tokens)
            drafts = [list(self.worker.rows[name].drafts) for name in names]
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))

    def _deliver(self, by_client):
        for batch in by_client.values():
            self.reported_finished += batch.finished_requests or ()
            for output in batch.outputs:
                reply = self.replies[output.request_id]
                assert reply.reason is None, "an output came after the last"
                reply.chunks.append(output)
                reply.reason = str(output.finish_reason) if output.finished else None

    def run_until(self, condition, most_steps=5000):
        for _ in range(most_steps):
            if condition():
                return
            self.step()
        raise AssertionError("the scheduler has stalled")

    def finish(self):
        self.run_until(lambda: not self.scheduler.has_requests())
        self.step()
        scheduler, images = self.scheduler, self.scheduler.encoder_cache_manager
        assert self.blocks_in_use == 0
        assert not any(block.ref_cnt for block in self.pool.blocks if not block.is_null)
        assert images.num_freeable_slots == images.cache_size
        assert not images.request_cached_ids
        assert not self.worker.rows
        assert scheduler.requests == scheduler._records == scheduler._branches == {}

    @property
    def blocks_in_use(self):
        return self.pool.num_gpu_blocks - 1 - self.pool.get_num_free_blocks()

    def expected(self, prompt, max_tokens=1000):
        def decode(start, limit, stops):
            tokens = [*start, self.model(start)]
            while len(tokens) < len(start) + limit and tokens[-1] not in stops:
                tokens.append(self.model(tokens))
            return tokens[len(start) :]

        limits = self.max_length, self.forking.get("max_children")
        return oracle.answer(decode, prompt, max_tokens, FORK, CHILD, {END}, *limits)


def _cache_config(blocks, block_size, recurrent, caching, drafts):
    spec = AttentionSpec(block_size, num_kv_heads=1, head_size=1, dtype=torch.bfloat16)
    layers = [FullAttentionManager.layer_config(spec)]
    if recurrent:
        spec = MambaSpec(block_size if caching else 4096, shapes=((1,),), dtypes=(torch.bfloat16,))
        options = {"enable_prefix_caching": caching, "num_speculative_blocks": drafts}
        layers.append(MambaManager.layer_config(spec, **options))
    groups = [KVCacheGroup.from_layers({f"layer{i}": layer}) for i, layer in enumerate(layers)]
    return KVCacheConfig(blocks, [], groups, prefix_cache_retention_interval=0)
