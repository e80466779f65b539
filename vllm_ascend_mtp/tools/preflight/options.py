"""What a preflight is asked to measure, and to assume."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# At one draft and at three this gives 1.7 and 2.5 tokens a step, near what published runs assume.
_USUAL_CHANCE_OF_A_DRAFT = 0.7


class Prompts(NamedTuple):
    requests: int
    tokens: int


@dataclass(frozen=True)
class Options:
    batches: Sequence[int] = ()
    contexts: Sequence[int] = ()
    """Each batch is measured at each context. An empty list selects the default."""
    temperature: float = 0
    top_p: float = 1
    prefill: Prompts | None = None
    """None for one prompt of the greatest length."""
    acceptance: float | None = None
    skew: float = 1
    expert_load: Path | None = None
    placement: Path | None = None
    recipe: str | None = None
    calibration: Path | None = None

    def tokens_per_step(self, config: VllmConfig) -> float:
        if self.acceptance is not None:
            return self.acceptance
        drafting = config.speculative_config
        if drafting is not None and drafting.synthetic_acceptance_rates:
            return 1 + sum(drafting.synthetic_acceptance_rates)
        return sum(_USUAL_CHANCE_OF_A_DRAFT**n for n in range(1 + config.num_speculative_tokens))

    def check(self, config: VllmConfig) -> None:
        if (batch := max(self.batches, default=0)) > (most := most_requests(config)):
            raise ValueError(
                f"--batch {batch} is more than the {most} requests that a decode step can hold. "
                "Raise --max-num-seqs or --max-num-batched-tokens."
            )
        longest = config.model_config.max_model_len
        if (context := max(self.contexts, default=0)) > longest:
            raise ValueError(f"--context {context} is more than --max-model-len, {longest}.")
        if (self.acceptance or 1) > (width := 1 + config.num_speculative_tokens):
            raise ValueError(
                f"--acceptance {self.acceptance:g} is more than the {width} tokens that a step can "
                f"give with {width - 1} drafts."
            )
        if self.prefill is None:
            return
        requests, tokens = self.prefill
        asked = f"--prefill {requests}x{tokens}"
        if tokens >= longest:
            raise ValueError(f"{asked} leaves no room for a token in --max-model-len, {longest}.")
        if requests > most:
            raise ValueError(f"{asked} is more than the {most} requests that a step can hold.")
        if requests > 1 and tokens > largest_chunk(config, requests):
            raise ValueError(
                f"{asked} does not fit in one step. Raise --max-num-batched-tokens, or ask for one "
                "request, whose prompt may take several steps."
            )


def most_requests(config: VllmConfig) -> int:
    scheduler = config.scheduler_config
    by_tokens = scheduler.max_num_batched_tokens // (1 + config.num_speculative_tokens)
    return max(min(scheduler.max_num_seqs, by_tokens), 1)


def largest_chunk(config: VllmConfig, requests: int) -> int:
    scheduler = config.scheduler_config
    chunk = (scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens) // requests
    return min(chunk, scheduler.long_prefill_token_threshold or chunk)
