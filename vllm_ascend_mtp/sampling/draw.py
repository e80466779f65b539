"""Random sampling in two stages: first a group of tokens, and then a token within that group.

Each stage is an exponential race. A candidate's time is an exponential random number divided by its
probability, and the shortest time wins. This is equivalent to vLLM's Gumbel noise, and as stable
under rounding, but needs only hundreds of random numbers per row instead of one per token.
"""

import torch
from torch import Tensor

from vllm_ascend_mtp.sampling.filters import Cut, Filters
from vllm_ascend_mtp.sampling.groups import GROUP, in_groups, pick_group
from vllm_ascend_mtp.sampling.noise import Noise


class Draw:
    def __init__(self, vocab_size: int, device: torch.device, in_place: bool = False) -> None:
        """With `in_place`, a call leaves the temperature and the filters applied to the logits."""
        self._groups = -(-vocab_size // GROUP)
        self._in_place = in_place
        self.noise = Noise(self._groups + GROUP, device)

    def __call__(
        self,
        logits: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        positions: Tensor,
        filters: Filters | None = None,
    ) -> Tensor:
        """Samples one token for each row of float32 logits. Capturable.

        It returns the argmax at temperature 0, and where a NaN or +inf logit makes the softmax NaN.
        """
        best, is_greedy = logits.argmax(-1), temperature == 0
        divisor = temperature.masked_fill(is_greedy, 1.0)[:, None]
        tempered = logits.div_(divisor) if self._in_place else logits / divisor
        probs = in_groups(tempered.softmax(-1))
        cut = None if filters is None else Cut.of(probs, filters, logits.shape[1])
        masses = probs.sum(-1) if cut is None else cut.masses

        # The logarithm must not be 0, or a token with probability 0 would give NaN.
        logs = self.noise.uniform(seeds, positions).log().clamp(max=-(2.0**-25))
        group = _race(masses, logs[:, : self._groups]).clamp(0, self._groups - 1)[:, None]
        candidates = pick_group(probs, group)
        if cut is not None:
            candidates = candidates.masked_fill(cut.drops_in(group, candidates), 0)
        drawn = group[:, 0] * GROUP + _race(candidates, logs[:, self._groups :])

        if self._in_place and cut is not None and filters is not None:
            cut.mask_(logits, probs, filters.top_k)
        return torch.where(~is_greedy & (candidates.sum(-1) > 0), drawn, best)


def _race(probs: Tensor, logs: Tensor) -> Tensor:
    return (probs / logs).argmin(-1)
