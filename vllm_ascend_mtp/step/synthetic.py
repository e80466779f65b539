"""Synthetic acceptance: drafts are accepted at random, so that a benchmark can assume a rate."""

from __future__ import annotations

import math

import torch
from vllm.logger import init_logger

from vllm_ascend_mtp.sampling.noise import Noise
from vllm_ascend_mtp.step.buffers import StepBuffers

logger = init_logger("vllm.ascend_mtp")


class SyntheticAcceptance:
    def __init__(self, rates: list[float], device: torch.device) -> None:
        """Rate `i` is the probability that the first `i + 1` drafts are all accepted."""
        self._rates = torch.tensor(rates, dtype=torch.float32, device=device)
        self._noise = Noise(1, device)
        logger.warning_once(
            "Synthetic acceptance is on: drafts are accepted by chance, for a mean of %g tokens "
            "a step. The generated text is wrong by design. Use it for benchmarks only.",
            1 + sum(rates),
        )

    def misses(self, rows: StepBuffers) -> torch.Tensor:
        """Which of the `[rows, K]` drafts are rejected. Call it before top-k and top-p apply.

        The rates never rise, so one random number per row decides all its drafts. That number comes
        from the seed and the position by integer arithmetic, and so is the same on every rank.
        """
        # Negative positions keep this number independent of those that sample the tokens.
        uniform = self._noise.uniform(rows.inputs.seeds, -2 - rows.positions[:, 0])
        # A draft that a grammar has masked is always rejected, or it would end the request.
        following = torch.cat([rows.input_ids[:, 1:], rows.input_ids[:, :1]], dim=1)
        logits = rows.logits.gather(2, following[:, :, None].long())[:, :-1, 0]
        return (uniform > self._rates[: rows.width - 1]) | (logits == -math.inf)
