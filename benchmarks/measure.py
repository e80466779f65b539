"""Runs one real engine, and measures the steps in which a whole batch decodes."""

from __future__ import annotations

import time
from dataclasses import dataclass
from statistics import mean
from typing import TYPE_CHECKING, Any

from benchmarks.cases import SAMPLING, Engine, Load

if TYPE_CHECKING:
    from vllm import LLM

SETTLING_STEPS = 3


@dataclass
class Result:
    mode: str
    drafts: int
    load: Load
    steps: list[dict[str, int]]
    """The first rank's counts, step by step."""
    tokens: int
    seconds: float
    mask_bytes: int
    simulated: bool

    def mean(self, count: str) -> float | None:
        """None for a count that hardware does not give."""
        return mean(step[count] for step in self.steps) if count in self.steps[0] else None

    def most(self, count: str) -> int | None:
        return max(step[count] for step in self.steps) if count in self.steps[0] else None

    @property
    def host_us(self) -> float:
        return mean(step["host_ns"] for step in self.steps) / 1000


def measure(engine: Engine, options: dict[str, Any], steps: int, shared: bool) -> list[Result]:
    from vllm import LLM

    from vllm_ascend_mtp.worker import probe

    llm = LLM(**options | engine.options(steps))
    mask_bytes, simulated = llm.collective_rpc("mask_bytes")[0], probe.attached is not None
    results = []
    for load in engine.loads:
        requests = _admit(llm, load, shared)
        timed = _time_steps(llm, load, steps)
        llm.llm_engine.abort_request(requests)
        results.append(Result(engine.mode, engine.drafts, load, *timed, mask_bytes, simulated))
    llm.llm_engine.engine_core.shutdown()
    return results


def _admit(llm: LLM, load: Load, shared: bool) -> list[str]:
    """Returns once every request is past its prompt."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    options = dict(SAMPLING[load.sampling])
    if regex := options.pop("regex", None):
        options["structured_outputs"] = StructuredOutputsParams(regex=regex)
    params = SamplingParams(
        **options, max_tokens=None, ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )
    requests = [f"{load}-{index}" for index in range(load.batch)]
    for index, request in enumerate(requests):
        # Unequal lengths, so that the requests do not all gain a block in the same step.
        prompt = _prompt(llm, load.context + index * 37 % 128, 0 if shared else index)
        llm.llm_engine.add_request(request, {"type": "token", "prompt_token_ids": prompt}, params)
    waiting = set(requests)
    while waiting:
        waiting -= {output.request_id for output in llm.llm_engine.step()}
    for _ in range(SETTLING_STEPS):
        llm.llm_engine.step()
    return requests


def _prompt(llm: LLM, length: int, seed: int) -> list[int]:
    """A counting story in the model's own tokens. With one seed, shorter prompts are prefixes."""
    from vllm_ascend_mtp.reference.language import prompt_ids
    from vllm_ascend_mtp.reference.vocabulary import build_tokenizer

    story = build_tokenizer(2 * length).decode(prompt_ids(2 * length, seed)[1:])
    return llm.get_tokenizer().encode(story, truncation=True, max_length=length)


def _time_steps(llm: LLM, load: Load, count: int) -> tuple[list[dict[str, int]], int, float]:
    llm.collective_rpc("start_timing")
    started = time.perf_counter()
    outputs = [output for _ in range(count) for output in llm.llm_engine.step()]
    seconds = time.perf_counter() - started
    steps = llm.collective_rpc("stop_timing")[0]
    if not steps or any(s["requests"] != load.batch or not s["decode_steps"] for s in steps):
        raise RuntimeError(
            f"{load.batch} requests of {load.context} tokens did not decode side by side. "
            "The cache may be too small for them: use smaller --batches or --contexts."
        )
    return steps, sum(len(output.outputs[0].token_ids) for output in outputs), seconds
