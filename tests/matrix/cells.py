"""The features that can be combined, and the flags that a combination needs."""

import json
from itertools import combinations

from tests.demo_checkpoint import derived
from tests.harness.layouts import (
    DCP2,
    DEEP,
    DP2,
    EP,
    FEW_GRAPHS,
    INT8_INDEXER,
    INT8_LATENT,
    PCP2,
    TP2,
)
from tests.harness.server import mtp
from tests.harness.trial import CHUNKED, MAX_LENGTH
from tests.matrix.forks import CHILD, FORK
from vllm_ascend_mtp.tools.commands.demo_model import DENSE_MLA

HYBRIDS = "qwen3.5", "qwen3.5-moe", "qwen3-next"
# A cell takes one value from each axis. The first is the default.
AXES = (
    ("deepseek-v3", "deepseek-v3.2", "glm-4", "glm-4-lite", "glm-5.2", *HYBRIDS),
    ("bf16", "W8A8"),
    ("ACL", "eager", "torchair"),
    ("bounded", "exact"),
    ("K3", "K0", "K1", "K5", "K2of3"),
    ("TP1", "TP2"),
    ("DP1", "DP2"),
    ("no-EP", "EP"),
    ("PCP1", "PCP2"),
    ("DCP1", "DCP2"),
    ("one-server", "disaggregated", "pipelined"),
    ("chunked", "unchunked"),
    ("prefix-cache", "no-prefix-cache"),
    ("async", "sync", "deep"),
    ("greedy", "random", "penalties"),
    ("no-forks", "forks"),
    ("bf16-cache", "int8-cache"),
    ("unsharded", "sharded"),
    ("no-DBO", "DBO"),
    ("no-flashcomm", "flashcomm"),
    ("gather", "all-to-all"),
    ("no-EPLB", "EPLB"),
    ("no-pool", "pool"),
)
AXIS_OF = {value: axis for axis in AXES for value in axis}
# Each family, in the layouts that its operators use.
IN_CI = (
    "deepseek-v3+forks+K5+random",
    "deepseek-v3.2+W8A8",
    "deepseek-v3.2+TP2+DCP2+K1",
    "glm-4+W8A8+TP2+EP+random",
    "glm-4-lite+sync+penalties",
    "glm-5.2+TP2+DP2+EP+DBO",
    "glm-5.2+W8A8+disaggregated",
    "glm-5.2+PCP2+K1+torchair",
)
# Sequence-parallel MoE takes three features at once, and each family's classes treat it their way.
BEYOND_PAIRS = (
    "deepseek-v3.2+W8A8+TP2+DP2+EP",
    "glm-4+W8A8+torchair+TP2+DP2+EP",
    "glm-4-lite+TP2+DP2+EP",
    # So does a sparse model's context under PCP and DCP together.
    "deepseek-v3.2+W8A8+torchair+PCP2+DCP2+int8-cache",
)
GLM_4 = "glm-4", "glm-4-lite"
SPARSE = "deepseek-v3.2", "glm-5.2"
_SHARDED = {f"{part}_tensor_parallel_size": 2 for part in ("lmhead", "embedding", "oproj", "mlp")}
_BALANCE = {"num_redundant_experts": 4, "window_size": 16, "step_interval": 32}
_FLAGS = {
    "DBO": ("--enable-dbo", "--dbo-prefill-token-threshold", 2),
    "EPLB": ("--enable-eplb", "--eplb-config", json.dumps(_BALANCE)),
    "pipelined": ("--pipeline-parallel-size", 2),
    "eager": ("--enforce-eager",),
    "TP2": TP2,
    "DP2": DP2,
    "EP": EP,
    "PCP2": PCP2,
    "DCP2": DCP2,
    "unchunked": (
        *("--no-enable-chunked-prefill", "--long-prefill-token-threshold", 0),
        *("--max-num-batched-tokens", 2 * MAX_LENGTH),
    ),
    "no-prefix-cache": ("--no-enable-prefix-caching",),
    "sync": ("--no-async-scheduling",),
    "deep": DEEP,
    "forks": ("--hf-overrides", json.dumps({"fork_token_id": FORK, "child_token_id": CHILD})),
    **{f"K{drafts}": mtp(drafts) for drafts in (1, 3, 5)},
    "K2of3": mtp(3, num_speculative_tokens_per_batch_size=[[1, 7, 2]]),
}


class Cell(tuple):
    @classmethod
    def of(cls, *values):
        """The defaults, but for `values`, of which the last on an axis counts."""
        chosen = {AXIS_OF[value]: value for value in values}
        return cls(chosen.get(axis, axis[0]) for axis in AXES)

    @classmethod
    def named(cls, name):
        return cls.of(*name.split("+"))

    def __str__(self):
        return "+".join([self.family, *(v for v in self[1:] if v != AXIS_OF[v][0])])

    @property
    def family(self):
        return self[0]

    @property
    def quantized(self):
        return "W8A8" if "W8A8" in self else None

    @property
    def checkpoint(self):
        """A dense model's int8 cache takes its scales from a quantized checkpoint."""
        scaled = {"int8-cache", "W8A8"} <= set(self) and self.family in DENSE_MLA
        return derived(self.family, self.quantized, cache_scales=scaled)

    @property
    def cache_flags(self):
        """Those that a prefill server must share."""
        if "int8-cache" not in self:
            return ()
        return INT8_LATENT + INT8_INDEXER * (self.family in SPARSE)

    @property
    def drafts(self):
        return next(int(value[1]) for value in self if value.startswith("K"))

    @property
    def ranks(self):
        return 2 ** len({"TP2", "DP2", "PCP2"}.intersection(self))

    @property
    def cost(self):
        """Ranks take time, and tracing on each of them takes more."""
        return (
            self.ranks * (1 + ("torchair" in self))
            + ("one-server" not in self)
            + self.ranks * ("pipelined" in self)
        )

    @property
    def environment(self):
        """With a buffer this small, the prompts' tokens are too many to dispatch."""
        return {"HCCL_BUFFSIZE": "3"} if "all-to-all" in self else {}

    @property
    def on_one_rank(self):
        """The decode server of a pipelined cell."""
        alone = "TP1", "DP1", "no-EP", "PCP1", "DCP1", "no-flashcomm", "gather", "disaggregated"
        return Cell.of(*self, *alone)

    @property
    def pairs(self):
        return set(combinations(self, 2))

    @property
    def flags(self):
        settings = {"lengths": "exact" if "exact" in self else "bounded"}
        if "torchair" in self:  # Tracing is slow, so only the largest batch gets graphs.
            settings["torchair_graph_config"] = {"enabled": True, "graph_batch_sizes": [7]}
        if "forks" in self:
            settings["forking"] = {"root_cache_threshold": 1}
        if "sharded" in self:
            settings["finegrained_tp_config"] = _SHARDED
        if "flashcomm" in self:
            settings["enable_flashcomm1"] = True
        if "all-to-all" in self:
            settings["prefill_exchange"] = "all_to_all"
        own = [flag for value in self for flag in _FLAGS.get(value, ())]
        if "DBO" in self and "ACL" in self:
            own += "--dbo-decode-token-threshold", 2
        return (
            *CHUNKED,
            *FEW_GRAPHS,
            "--additional-config",
            json.dumps(settings),
            *own,
            *self.cache_flags,
        )
