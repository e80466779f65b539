"""The random draw: a race among groups of tokens, and then one within the group that won.

A runner's time is an exponential number over its chance, so it wins with just that chance. This
is vLLM's Gumbel noise, and as steady under rounding, with hundreds of numbers a row in place of
one for each token.
"""

import torch
from torch import Tensor

from vllm_ascend_mtp.sampling.filters import Cut, Filters
from vllm_ascend_mtp.sampling.groups import GROUP, in_groups, pick_group
from vllm_ascend_mtp.sampling.noise import Noise


class Draw:
    def __init__(self, vocab_size: int, device: torch.device, in_place: bool = False) -> None:
        """With `in_place` a call leaves the logits tempered and filtered, and else untouched."""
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
        """One token for each row of float32 logits. Capturable.

        It is the best token at temperature 0, and where a logit of NaN or +inf leaves no chances.
        """
        best, is_greedy = logits.argmax(-1), temperature == 0
        divisor = temperature.masked_fill(is_greedy, 1.0)[:, None]
        tempered = logits.div_(divisor) if self._in_place else logits / divisor
        chances = in_groups(tempered.softmax(-1))
        cut = None if filters is None else Cut.of(chances, filters, logits.shape[1])
        masses = chances.sum(-1) if cut is None else cut.masses

        # Never 0, by which a token without a chance would be NaN.
        logs = self.noise.uniform(seeds, positions).log().clamp(max=-(2.0**-25))
        group = _race(masses, logs[:, : self._groups]).clamp(0, self._groups - 1)[:, None]
        runners = pick_group(chances, group)
        if cut is not None:
            runners = runners.masked_fill(cut.drops_in(group, runners), 0)
        drawn = group[:, 0] * GROUP + _race(runners, logs[:, self._groups :])

        if self._in_place and cut is not None and filters is not None:
            cut.mask_(logits, chances, filters.top_k)
        return torch.where(~is_greedy & (runners.sum(-1) > 0), drawn, best)


def _race(chances: Tensor, logs: Tensor) -> Tensor:
    return (chances / logs).argmin(-1)
