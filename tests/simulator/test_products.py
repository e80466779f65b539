"""Half-precision products are summed in fp32 and rounded once."""

import pytest
import torch
from torch.nn.functional import linear

FORMS = {
    "mm": lambda x, w, b: x @ w.T,
    "linear": lambda x, w, b: linear(x, w, b),
    "in place": lambda x, w, b: b.repeat(len(x), 1).addmm_(x, w.T),
    "out": lambda x, w, b: torch.mm(x, w.T, out=x.new_empty(0)),
    "strided out": lambda x, w, b: torch.mm(x, w.T, out=x.new_empty(len(w), len(x)).T),
    "bmm": lambda x, w, b: torch.bmm(x[None], w.T[None]),
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x[None], w.T[None], beta=2),
    "mv": lambda x, w, b: w @ x[0],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", FORMS)
def test_a_half_product_is_the_exact_one_rounded_once(form, dtype):
    # Small integers, whose sums fp32 holds exactly in any order and a half type does not.
    operands = [torch.randint(0, 8, shape) for shape in [(5, 700), (9, 700), (9,)]]
    result = FORMS[form](*(operand.to(dtype).npu() for operand in operands))
    assert result.dtype == dtype
    assert torch.equal(result.cpu(), FORMS[form](*operands).to(dtype))


def test_mixed_types_are_still_refused():
    x = torch.ones(2, 2, device="npu")
    with pytest.raises(RuntimeError, match="same dtype"):
        (x.bfloat16() @ x).cpu()
