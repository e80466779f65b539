"""Runs one real engine, and measures its steps under each load."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.cases import SAMPLING, Engine, Load

if TYPE_CHECKING:
    from vllm import LLM

SETTLING_STEPS = 3
OUTPUT_TOKENS = 32, 160
STEPS_PER_STEADY_STEP = 4
"""Arrivals are measured for longer, so that a mean covers many of them."""
Timed = tuple[list[dict[str, int]], int, float]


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
        timed = _arrivals(llm, load, steps) if load.arrivals else _steady(llm, load, steps, shared)
        results.append(Result(engine.mode, engine.drafts, load, *timed, mask_bytes, simulated))
    llm.llm_engine.engine_core.shutdown()
    return results


def _steady(llm: LLM, load: Load, count: int, shared: bool) -> Timed:
    """The steps in which the whole batch decodes."""
    # Unequal lengths, so that the requests do not all gain a block in the same step.
    requests = [
        _add(llm, load, index, load.context + index * 37 % 128, 0 if shared else index, None)
        for index in range(load.batch)
    ]
    waiting = set(requests)
    while waiting:
        waiting -= {output.request_id for output in llm.llm_engine.step()}
    for _ in range(SETTLING_STEPS):
        llm.llm_engine.step()
    timed = steps, _, _ = _time_steps(llm, count, before_each=lambda: None)
    llm.llm_engine.abort_request(requests)
    if not steps or any(s["requests"] != load.batch or not s["decode_steps"] for s in steps):
        raise RuntimeError(
            f"{load.batch} requests of {load.context} tokens did not decode side by side. "
            "The cache may be too small for them: use smaller --batches or --contexts."
        )
    return timed


def _arrivals(llm: LLM, load: Load, count: int) -> Timed:
    """Every step under Poisson arrivals. Prompts are log-uniform from 16 tokens, and uncached."""
    rng, requests = np.random.default_rng(0), list[str]()
    # At about two tokens a step, this keeps four fifths of the batch busy.
    rate = 0.8 * load.batch * 2 / mean(OUTPUT_TOKENS)

    def arrive(newcomers: int) -> None:
        for _ in range(max(newcomers, not llm.llm_engine.has_unfinished_requests())):
            length = round(math.exp(rng.uniform(math.log(16), math.log(load.context))))
            seed, outputs = load.context + len(requests), int(rng.integers(*OUTPUT_TOKENS))
            requests.append(_add(llm, load, len(requests), length, seed, outputs))

    arrive(load.batch * 4 // 5)
    for _ in range(SETTLING_STEPS):
        llm.llm_engine.step()
    timed = _time_steps(llm, STEPS_PER_STEADY_STEP * count, lambda: arrive(rng.poisson(rate)))
    llm.llm_engine.abort_request(requests)
    return timed


def _add(llm: LLM, load: Load, index: int, length: int, seed: int, outputs: int | None) -> str:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    options = dict(SAMPLING[load.sampling])
    if regex := options.pop("regex", None):
        options["structured_outputs"] = StructuredOutputsParams(regex=regex)
    params = SamplingParams(
        **options, max_tokens=outputs, ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )
    request, prompt = f"{load}-{index}", _prompt(llm, length, seed)
    llm.llm_engine.add_request(request, {"type": "token", "prompt_token_ids": prompt}, params)
    return request


def _prompt(llm: LLM, length: int, seed: int) -> list[int]:
    """A counting story in the model's own tokens. With one seed, shorter prompts are prefixes."""
    from vllm_ascend_mtp.reference.language import prompt_ids
    from vllm_ascend_mtp.reference.vocabulary import build_tokenizer

    story = build_tokenizer(2 * length).decode(prompt_ids(2 * length, seed)[1:])
    return llm.get_tokenizer().encode(story, truncation=True, max_length=length)


def _time_steps(llm: LLM, count: int, before_each: Callable[[], None]) -> Timed:
    llm.collective_rpc("start_timing")
    tokens, seconds = 0, 0.0
    for _ in range(count):
        before_each()
        started = time.perf_counter()
        tokens += sum(len(output.outputs[0].token_ids) for output in llm.llm_engine.step())
        seconds += time.perf_counter() - started
    return llm.collective_rpc("stop_timing")[0], tokens, seconds
