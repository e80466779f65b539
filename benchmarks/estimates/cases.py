"""The steps to estimate, with the figures that others published for their own software."""

import json
from dataclasses import dataclass
from typing import Any

from benchmarks.models import DEEPSEEK_V3, DEEPSEEK_V32, GLM_5

RECIPES = "CANN's recipes"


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
    random: bool = False
    published_ms: float | None = None
    source: str = ""

    @property
    def name(self) -> str:
        layout = f"DP{self.data_parallel}"
        layout += f" x TP{self.tensor_parallel}" * (self.tensor_parallel > 1)
        load = f"{self.requests} x {self.tokens:,}"
        if self.chunk is None:
            return f"{self.model} decode, {self.chip}, {layout}, {load}, K = {self.drafts}"
        if self.chunk < self.tokens:
            load = f"{self.chunk:,} after {self.tokens - self.chunk:,}"
        return f"{self.model} prefill, {self.chip}, {layout}, {load}"

    def flags(self, baseline: bool) -> list[str]:
        """For preflight."""
        rows = self.requests * (1 + self.drafts)
        drafting = {"method": "mtp", "num_speculative_tokens": self.drafts}
        options = {
            "chip": self.chip,
            "quantize": "W8A8",
            "data-parallel-size": self.data_parallel,
            "tensor-parallel-size": self.tensor_parallel,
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
            "additional-config": {
                "lengths": "exact" if baseline else "bounded",
                "graph_prefill_tokens": 0,  # As on a decode server.
            },
        }
        flags = ["--enable-expert-parallel", *["--random"] * self.random]
        for name, value in options.items():
            if value is not None:
                flags += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
        return flags


def _with_experts(count: int) -> dict[str, Any]:
    """The published runs fill their ranks with redundant and shared experts."""
    return DEEPSEEK_V3 | {"n_routed_experts": count}


CASES = [
    Case("R1", DEEPSEEK_V3, 128, 1, 48, 4096, 1, 1.7, published_ms=76.3, source=RECIPES),
    Case("R1", _with_experts(320), 320, 1, 48, 4096, 1, 1.7, published_ms=84, source="CloudMatrix"),
    Case("R1", _with_experts(288), 288, 1, 60, 3072, 1, 1.9, published_ms=95, source="xDeepServe"),
    Case("V3.2", DEEPSEEK_V32, 128, 1, 2, 65536, 3, 2.44, published_ms=48.4, source=RECIPES),
    Case("V3.2", DEEPSEEK_V32, 128, 1, 4, 65536, 3, 2.44, published_ms=55.6, source=RECIPES),
    Case("GLM-5", GLM_5, 8, 4, 3, 20000, 2, random=True, published_ms=74.3, source="vllm-ascend"),
    Case("V3", DEEPSEEK_V3, 4, 4, 16, 4096, 3),
    Case("V3", DEEPSEEK_V3, 4, 4, 16, 4096, 3, chip="A2"),
    Case("R1", DEEPSEEK_V3, 32, 1, 2, 4096, 1, chunk=8192, published_ms=3128, source=RECIPES),
    Case("V3.2", DEEPSEEK_V32, 2, 16, 1, 65535, 1, chunk=16384),
    Case("R1", DEEPSEEK_V3, 32, 1, 1, 8191, 1, chunk=256),
]
