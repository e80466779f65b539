"""Judges a greedy engine by feeding its own output to fp32 models.

The output cannot be required to equal an fp32 run, because bf16 may resolve near-ties differently.
Correct text is not enough either, because rejection sampling hides a broken drafter. So the judge
checks that each token was nearly the best, and counts the accepted drafts of a correct drafter.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from vllm_ascend_mtp.reference.drafter import Drafter
from vllm_ascend_mtp.reference.hybrid.drafter import HybridDrafter

# How far a token's logit may be below the best. docs/judge.md has the measurements behind it.
MARGIN = 0.25

Sample = tuple[Sequence[int], Sequence[int]]


@dataclass(frozen=True)
class Round:
    """One verification, made when the request had `generated` output tokens."""

    generated: int
    drafts: tuple[int, ...]
    accepted: int


@dataclass(frozen=True)
class Replay:
    """One request. A shortfall is how far an output token's logit lies below the best."""

    shortfalls: list[float]
    rounds: list[Round]


@dataclass(frozen=True)
class Verdict:
    tokens: int
    within_margin: float
    worst_shortfall: float
    rounds: int
    accepted: int
    accepted_by_depth: tuple[int, ...]

    @property
    def accepted_per_round(self) -> float:
        return self.accepted / self.rounds if self.rounds else 0.0


class Judge:
    """The target is `transformers`' own, so any causal model will do.

    Drafts need a DeepSeek, a GLM, a Qwen3.5 or a Qwen3-Next.
    """

    def __init__(self, model: str | Path, margin: float = MARGIN) -> None:
        self.model = model
        self.margin = margin
        self.target = _load_quietly(model)

    @cached_property
    def drafter(self) -> Drafter | HybridDrafter:
        directory = Path(self.model)
        if not directory.is_dir():
            directory = Path(snapshot_download(str(self.model), allow_patterns="*.safetensors"))
        if self.target.config.model_type.startswith(("qwen3_5", "qwen3_next")):
            return HybridDrafter.load(directory, self.target)
        return Drafter.load(directory, self.target.config)

    def verdict(
        self, samples: Iterable[Sample], num_drafts: int = 0, max_model_len: int | None = None
    ) -> Verdict:
        replays = [self.replay(*sample, num_drafts, max_model_len) for sample in samples]
        if not replays:
            raise ValueError("There are no samples to judge.")
        shortfalls = [shortfall for replay in replays for shortfall in replay.shortfalls]
        accepted = [round_.accepted for replay in replays for round_ in replay.rounds]
        return Verdict(
            tokens=len(shortfalls),
            within_margin=sum(s <= self.margin for s in shortfalls) / len(shortfalls),
            worst_shortfall=max(shortfalls),
            rounds=len(accepted),
            accepted=sum(accepted),
            accepted_by_depth=tuple(sum(n > d for n in accepted) for d in range(num_drafts)),
        )

    @torch.no_grad()
    def replay(
        self,
        prompt_ids: Sequence[int],
        output_ids: Sequence[int],
        num_drafts: int = 0,
        max_model_len: int | None = None,
    ) -> Replay:
        """Rounds are counted as vLLM's scheduler counts them.

        The prefill's token belongs to no round. The last round counts every draft that the target
        accepted, even those that `max_tokens` or a stop token then cut from the output.
        """
        tokens, states, logits = self._run_target(prompt_ids, output_ids)
        logits = logits[len(prompt_ids) - 1 : -1]
        chosen = logits[torch.arange(len(output_ids)), list(output_ids)]
        shortfalls = (logits.amax(-1) - chosen).tolist()
        if num_drafts == 0:
            return Replay(shortfalls, [])

        proposals = self._propose(tokens, states, len(prompt_ids), num_drafts)
        rounds, generated = [], 1
        while generated < len(output_ids):
            drafts = proposals[generated]
            if max_model_len is not None:
                drafts = drafts[: max(0, max_model_len - len(prompt_ids) - generated - 1)]
            if not drafts:
                break
            accepted = _common_prefix(drafts, output_ids[generated:])
            if generated + accepted == len(output_ids) and accepted < len(drafts):
                accepted += self._verify([*prompt_ids, *output_ids], drafts[accepted:])
            rounds.append(Round(generated, drafts, accepted))
            generated += accepted + 1
        return Replay(shortfalls, rounds)

    @torch.no_grad()
    def drafts(
        self, prompt_ids: Sequence[int], output_ids: Sequence[int], num_drafts: int
    ) -> dict[int, tuple[int, ...]]:
        """The drafts after each count of output tokens, whether or not a round began there."""
        tokens, states, _ = self._run_target(prompt_ids, output_ids)
        return self._propose(tokens, states, len(prompt_ids), num_drafts)

    @torch.no_grad()
    def logprobs(self, token_ids: Sequence[int]) -> Tensor:
        """`[tokens, vocabulary]`: row i is for the token that follows `token_ids[: i + 1]`."""
        return self.target(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)

    def _run_target(
        self, prompt_ids: Sequence[int], output_ids: Sequence[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not prompt_ids or not output_ids:
            raise ValueError("A sample needs at least one prompt token and one output token.")
        tokens = torch.tensor([[*prompt_ids, *output_ids]])
        result = self.target(tokens, use_cache=False, output_hidden_states=True)
        return tokens, result.hidden_states[-1], result.logits[0]

    def _propose(
        self, tokens: Tensor, states: Tensor, prompt_length: int, num_drafts: int
    ) -> dict[int, tuple[int, ...]]:
        starts = torch.arange(prompt_length - 1, tokens.shape[1] - 1)
        drafts = self.drafter(tokens, states, starts, num_drafts)[0].argmax(-1)
        return dict(enumerate(map(tuple, drafts.tolist()), start=1))

    def _verify(self, token_ids: list[int], drafts: Sequence[int]) -> int:
        best = self.logprobs([*token_ids, *drafts[:-1]])[-len(drafts) :].argmax(-1)
        return _common_prefix(drafts, best.tolist())


def _common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


def _load_quietly(model: str | Path) -> Any:
    """`transformers` would list each tensor of the MTP layer as unexpected."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
    target, report = loaded
    if report["missing_keys"]:
        raise ValueError(f"{model} lacks the tensors {sorted(report['missing_keys'])}.")
    return target
