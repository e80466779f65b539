"""The steps to estimate, with the figures that others published for their own software."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, cast

from benchmarks.models import DEEPSEEK_V3, DEEPSEEK_V32, GLM_5

RECIPES = "CANN's recipes"
_SAMPLING_FLAGS = {"greedy": [], "temperature": ["--random"], "top-p": ["--top-p", "0.95"]}


@dataclass(frozen=True)
class Case:
    model: str
    config: dict[str, Any]
    data_parallel: int
    tensor_parallel: int
    requests: int
    """On each DP rank."""
    tokens: int
    """Each request's context, or in a prefill its prompt."""
    drafts: int
    acceptance: float | None = None
    chunk: int | None = None
    """The tokens of a prefill step. None for a decode step."""
    chip: str = "A3"
    sampling: str = "greedy"
    int8_caches: bool = False
    sharded: dict[str, int] = field(default_factory=dict)
    """The ranks that share each part, as `finegrained_tp_config` names the parts."""
    micro_batches: bool = False
    pcp: int = 1
    dcp: int = 1
    flashcomm: bool = False
    with_baseline: bool = False
    published_ms: float | None = None
    source: str = ""

    @property
    def name(self) -> str:
        layout = f"DP{self.data_parallel}"
        layout += f" x PCP{self.pcp}" * (self.pcp > 1)
        layout += f" x TP{self.tensor_parallel}" * (self.tensor_parallel > 1)
        layout += f", DCP{self.dcp}" * (self.dcp > 1)
        load = f"{self.requests} x {self.tokens:,}"
        if self.chunk is None:
            load += f", K = {self.drafts}"
        elif self.chunk < self.tokens:
            load = f"{self.chunk:,} after {self.tokens - self.chunk:,}"
        kind = "prefill" if self.chunk else "decode"
        marks = {
            f"{self.model} {kind}, {self.chip}, {layout}, {load}": True,
            self.sampling: self.sampling != "greedy",
            "int8 caches": self.int8_caches,
            **{f"{part} over {ranks}": True for part, ranks in self.sharded.items()},
            "micro-batches": self.micro_batches,
            "sequence-parallel": self.flashcomm,
        }
        return ", ".join(mark for mark, applies in marks.items() if applies)

    def flags(self, baseline: bool) -> list[str]:
        """For preflight."""
        rows = self.requests * (1 + self.drafts)
        drafting = {"method": "mtp", "num_speculative_tokens": self.drafts}
        options = {
            "chip": self.chip,
            "quantize": "W8A8",
            "data-parallel-size": self.data_parallel,
            "tensor-parallel-size": self.tensor_parallel,
            "prefill-context-parallel-size": self.pcp,
            "decode-context-parallel-size": self.dcp,
            "batch": self.requests,
            "context": self.tokens,
            "acceptance": self.acceptance,
            "prefill": f"{self.requests}x{self.tokens}" if self.chunk else "1x128",
            "gpu-memory-utilization": 0.92,
            "max-num-seqs": self.requests,
            "max-model-len": self.tokens + 1024,
            "max-num-batched-tokens": self.chunk or max(rows, 128),
            "speculative-config": drafting | ({"enforce_eager": True} if baseline else {}),
            "compilation-config": {"decode_cudagraph_capture_request_sizes": [self.requests]},
            "kv-cache-dtype": "int8" if self.int8_caches else None,
            "additional-config": {
                "enable_flashcomm1": self.flashcomm,
                "enable_sparse_li_c8": self.int8_caches and "index_topk" in self.config,
                "finegrained_tp_config": {
                    f"{part}_tensor_parallel_size": ranks for part, ranks in self.sharded.items()
                },
                "lengths": "exact" if baseline else "bounded",
                "graph_prefill_tokens": 0,  # As on a decode server.
            },
        }
        flags = ["--enable-expert-parallel", *_SAMPLING_FLAGS[self.sampling]]
        flags += ["--enable-dbo"] * self.micro_batches
        ranks = self.data_parallel * self.tensor_parallel
        flags += ["--enable-eplb"] * (ranks > self.config["n_routed_experts"])
        for name, value in options.items():
            if value is not None:
                flags += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
        return flags


def _tuned(case: Case, published_ms: float, source: str = RECIPES, **sharded: int) -> Case:
    """With the settings that a large deployment would choose."""
    return replace(
        case,
        int8_caches=True,
        sharded={"lmhead": 16} | sharded,
        published_ms=published_ms,
        source=source,
    )


_R1 = Case("R1", DEEPSEEK_V3, 128, 1, 48, 4096, 1, 1.7)
_V32 = Case("V3.2", DEEPSEEK_V32, 128, 1, 4, 65536, 3, 2.44)
_NODE = Case("V3", DEEPSEEK_V3, 4, 4, 16, 4096, 3, with_baseline=True)
R1 = _tuned(_R1, 76.3)
# A sparse model's int8 caches buy memory, and cost a little time.
V32 = replace(_tuned(_V32, 55.6, oproj=4, mlp=8), int8_caches=False)
GLM = Case(
    "GLM-5", GLM_5, 8, 4, 3, 20000, 2, sampling="top-p", published_ms=74.3, source="vllm-ascend"
)
GREEDY = Case("V3.1", DEEPSEEK_V3, 32, 1, 28, 4096, 3)
TEMPERATURE, TOP_P = (replace(GREEDY, sampling=kind) for kind in ("temperature", "top-p"))

R1_PREFILL = Case(
    "R1", DEEPSEEK_V3, 32, 1, 2, 4096, 1, chunk=8192, published_ms=3128, source=RECIPES
)
R1_HALVES = replace(R1_PREFILL, micro_batches=True, published_ms=2512)
V32_PREFILL = Case("V3.2", DEEPSEEK_V32, 2, 16, 1, 65535, 1, chunk=16384)
ON_A_DECODE_SERVER = Case("R1", DEEPSEEK_V3, 32, 1, 1, 39999, 1, chunk=256)
AFTER_A_LONG_CONTEXT = Case("R1", DEEPSEEK_V3, 32, 1, 1, 135024, 1, chunk=1024)
_NODE_PREFILL = Case("V3", DEEPSEEK_V3, 4, 4, 1, 4096, 3, chunk=4096)
_TP_ALONE = Case("V3", DEEPSEEK_V3, 1, 16, 1, 8192, 3, chunk=8192)
WITHOUT_PCP = Case("R1", DEEPSEEK_V3, 1, 16, 1, 131072, 1, chunk=16384, flashcomm=True)
WITH_PCP = replace(WITHOUT_PCP, pcp=4)
_LONGER_ROPE = DEEPSEEK_V3 | {
    "max_position_embeddings": 409600,
    "rope_scaling": cast(dict, DEEPSEEK_V3["rope_scaling"]) | {"factor": 100},
}
GROWING = [
    Case("R1", _LONGER_ROPE, 4, 16, 1, tokens, 1, chunk=4000) for tokens in (4000, 40000, 400000)
]

CASES = [
    replace(_R1, with_baseline=True),
    R1,
    replace(R1, micro_batches=True),
    _tuned(Case("R1", DEEPSEEK_V3, 320, 1, 48, 4096, 1, 1.7), 84, "CloudMatrix"),
    _tuned(Case("R1", DEEPSEEK_V3, 288, 1, 60, 3072, 1, 1.9), 95, "xDeepServe"),
    replace(_V32, with_baseline=True),
    V32,
    replace(V32, int8_caches=True),
    replace(V32, requests=2, published_ms=48.4),
    GLM,
    GREEDY,
    TEMPERATURE,
    TOP_P,
    _NODE,
    replace(_NODE, chip="A2"),
    R1_PREFILL,
    R1_HALVES,
    V32_PREFILL,
    ON_A_DECODE_SERVER,
    AFTER_A_LONG_CONTEXT,
    _NODE_PREFILL,
    replace(_NODE_PREFILL, chip="A2"),
    _TP_ALONE,
    replace(_TP_ALONE, flashcomm=True),
    WITHOUT_PCP,
    WITH_PCP,
    *GROWING,
]
