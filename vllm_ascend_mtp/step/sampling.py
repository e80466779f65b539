"""The forms of a step's sampling, and the cheapest one that serves a batch."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from vllm.v1.worker.gpu.sample.states import SamplingStates


class Sampling(NamedTuple):
    """Each feature leaves the requests that do not use it unchanged."""

    name: str
    random: bool = False
    filters: bool = False
    """Min-p, top-k and top-p."""
    extras: bool = False
    """Logit bias, penalties and logprobs."""


GREEDY = Sampling("sample_greedy")
EVERYTHING = Sampling("sample_filtered_extras", random=True, filters=True, extras=True)

# Each has a graph for each size. The cheapest come first.
ACL_SAMPLINGS = (
    GREEDY,
    Sampling("sample_random", random=True),
    Sampling("sample_filtered", random=True, filters=True),
    Sampling("sample_greedy_extras", extras=True),
    EVERYTHING,
)
# Fewer, because each is traced and compiled together with all the draft passes.
TORCHAIR_SAMPLINGS = GREEDY, Sampling("sample_random", random=True, filters=True), EVERYTHING


def cheapest(
    forms: tuple[Sampling, ...], states: SamplingStates, indices: np.ndarray, extras: bool
) -> Sampling:
    drawing = indices[states.temperature.np[indices] != 0]
    random = len(drawing) > 0
    filters = random and bool(
        (states.top_p.np[drawing] < 1).any()
        or (states.top_k.np[drawing] < states.vocab_size).any()
        or states.min_p.np[drawing].any()
    )
    # Extras that have run eagerly must not run again.
    return next(
        form
        for form in forms
        if form.random >= random and form.filters >= filters and form.extras == extras
    )
