"""The findings of docs/recurrent-operators.md, on its shortest input."""

import pytest

from benchmarks.state_precision import FORMS, HEADS, errors

BF16_STEP = 2**-7


@pytest.mark.simulated
def test_a_bf16_state_costs_fast_heads_little_and_slow_heads_more_at_each_rounding():
    (by_form,) = errors([1024])
    prefill, drafts, single = (dict(zip(HEADS, by_form[form], strict=True)) for form in FORMS)
    for head, (rate, _) in HEADS.items():
        if rate >= 0.5:
            assert max(prefill[head], drafts[head], single[head]) < BF16_STEP
        else:
            assert prefill[head] < drafts[head] < single[head] < 0.05
            assert single[head] > 2 * BF16_STEP
