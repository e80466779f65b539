"""What is measured: engines to start, and loads to put on each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

ACL, TORCHAIR, EXACT, BASELINE = MODES = "acl", "torchair", "exact", "baseline"
BASELINE_IS = 'this plugin with lengths: "exact" and an eager drafter; it is not vllm-ascend'
EXACT_IS = 'this plugin with lengths: "exact" and the drafter in its graphs'

GREEDY = "greedy"
SAMPLING: dict[str, dict[str, Any]] = {
    GREEDY: {"temperature": 0},
    "temperature, top-k, top-p": {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
    "penalties": {"temperature": 0, "repetition_penalty": 1.05, "frequency_penalty": 0.01},
    "logprobs": {"temperature": 0, "logprobs": 5},
    "grammar": {"temperature": 0, "regex": "[a-zA-Z .\n]{2000,}"},
}


@dataclass(frozen=True)
class Load:
    batch: int
    context: int
    sampling: str = GREEDY
    arrivals: bool = False
    """Requests come and go, with prompts of up to `context` tokens, and every step is measured."""


@dataclass(frozen=True)
class Engine:
    mode: str
    drafts: int
    loads: tuple[Load, ...]

    def options(self, steps: int) -> dict[str, Any]:
        """For `vllm.LLM`. Every mode gets a graph for just the batches that it is given."""
        from vllm_ascend_mtp.graphs.api import graph_options

        sizes = sorted({load.batch for load in self.loads})
        longest = max(load.context for load in self.loads)
        speculation = {"method": "mtp", "num_speculative_tokens": self.drafts}
        options = graph_options(TORCHAIR if self.mode == TORCHAIR else ACL, sizes)
        if self.mode in (EXACT, BASELINE):
            options["additional_config"] = {"lengths": "exact"}
        if self.mode == BASELINE:
            speculation["enforce_eager"] = True
        return options | {
            "speculative_config": speculation,
            "max_num_seqs": sizes[-1],
            "max_model_len": longest + 128 + (steps + 64) * (1 + self.drafts),
            "worker_cls": "benchmarks.worker.TimedWorker",
        }


def engines(
    modes: list[str], drafts: list[int], batches: list[int], contexts: list[int]
) -> list[Engine]:
    """Every batch at every context, and at the middle K and batch each sampling and arrivals."""
    grid = tuple(Load(batch, context) for batch in batches for context in contexts)
    kinds = tuple(Load(middle(batches), contexts[0], kind) for kind in SAMPLING if kind != GREEDY)
    kinds += tuple(Load(middle(batches), context, arrivals=True) for context in contexts)
    return [
        Engine(mode, k, grid + kinds if k == middle(drafts) else grid)
        for k in drafts
        for mode in modes
    ]


def middle(values: list[int]) -> int:
    return sorted(values)[len(values) // 2]
