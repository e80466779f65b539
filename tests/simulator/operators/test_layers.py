"""Norms, activation, rope, matrix products, merging and sampling against plain formulas."""

import pytest
import torch

from tests.simulator.operators.support import (
    BF16,
    assert_rounds_to,
    int32,
    rand,
    run,
    run_in_place,
)

each_float = pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])


def rms_norm(x, gamma, epsilon):
    return torch.nn.functional.rms_norm(x.double(), gamma.shape, gamma.double(), epsilon)


def angles(*shape):
    """Cos and sin of random angles, and the complex factors that their rounded values stand for."""
    theta = 6 * torch.rand(shape)
    cos, sin = theta.cos().to(BF16), theta.sin().to(BF16)
    return cos, sin, torch.complex(cos.double(), sin.double())


def twice(half):
    return torch.cat((half, half), -1)


def turned(real, imaginary, factors):
    product = torch.complex(real.double(), imaginary.double()) * factors
    return product.real, product.imag


@each_float
@pytest.mark.parametrize("gamma_shape", [(8,), (3, 8)])
def test_rms_norm(dtype, gamma_shape):
    x, gamma = rand(2, 3, 16, dtype=dtype)[..., :8], rand(*gamma_shape, dtype=torch.float32)
    out, rstd = run("npu_rms_norm", input=x, gamma=gamma, epsilon=0.1)
    assert out.dtype == dtype
    assert_rounds_to(out, rms_norm(x, gamma, 0.1))
    assert_rounds_to(rstd * x * gamma, rms_norm(x, gamma, 0.1))


@each_float
def test_add_rms_norm(dtype):
    x1, x2, gamma = rand(3, 8, dtype=dtype), rand(3, 8, dtype=dtype), rand(8, dtype=dtype)
    out, rstd, total = run("npu_add_rms_norm", x1=x1, x2=x2, gamma=gamma)
    exact = x1.double() + x2.double()
    assert_rounds_to(total, exact)
    assert_rounds_to(out, rms_norm(exact, gamma, 1e-6))
    assert_rounds_to(rstd, 8**0.5 / exact.norm(dim=-1, keepdim=True))


@each_float
@pytest.mark.parametrize("dim", [0, -1])
def test_swiglu(dtype, dim):
    x = rand(4, 6, dtype=dtype)
    gate, up = x.double().chunk(2, dim)
    assert_rounds_to(run("npu_swiglu", input=x, dim=dim), gate / (1 + (-gate).exp()) * up)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("npu_rms_norm", {"input": (2, 8), "gamma": (8,)}),
        ("npu_add_rms_norm", {"x1": (2, 8), "x2": (2, 8), "gamma": (8,)}),
        ("npu_swiglu", {"input": (2, 8)}),
    ],
)
def test_fp32_inputs_are_not_overwritten(name, arguments):
    arguments = {key: rand(*shape, dtype=torch.float32) for key, shape in arguments.items()}
    torch.testing.assert_close(run_in_place(name, **arguments), arguments, rtol=0, atol=0)


@pytest.mark.parametrize("positions", [1, 3])
def test_interleave_rope_leaves_pairs_apart(positions):
    x, (cos, sin, factors) = rand(2, 4, 3, 64), angles(2, 1, positions, 32)
    out = run("npu_interleave_rope", x=x, cos=twice(cos), sin=twice(sin))
    assert_rounds_to(out, torch.cat(turned(x[..., ::2], x[..., 1::2], factors), -1))


@pytest.mark.parametrize(("shape", "tokens"), [((5, 3), (5, 1)), ((2, 5, 3), (1, 5, 1))])
def test_rotary_mul(shape, tokens):
    x, (cos, sin, factors) = rand(*shape, 12), angles(*tokens, 6)
    out = run("npu_rotary_mul", input=x, r1=twice(cos), r2=twice(sin))
    assert_rounds_to(out, torch.cat(turned(*x.chunk(2, -1), factors), -1))
    r1, r2 = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    out = run("npu_rotary_mul", input=x, r1=r1, r2=r2, rotary_mode="interleave")
    assert_rounds_to(out, torch.stack(turned(x[..., ::2], x[..., 1::2], factors), -1).flatten(-2))


@pytest.mark.parametrize(("layout", "tokens"), [("TND", (5,)), ("BSND", (2, 5))])
def test_apply_rotary_pos_emb_works_in_place(layout, tokens):
    cos, sin, factors = angles(*tokens, 1, 32)
    inputs = {"query": rand(*tokens, 4, 64), "key": rand(*tokens, 2, 64)}
    arguments = inputs | {"cos": twice(cos), "sin": twice(sin), "layout": layout}
    after = run_in_place("npu_apply_rotary_pos_emb", **arguments)
    for name, result in zip(inputs, run("npu_apply_rotary_pos_emb", **arguments), strict=True):
        assert_rounds_to(result, torch.cat(turned(*inputs[name].chunk(2, -1), factors), -1))
        assert torch.equal(after[name], result)


@pytest.mark.parametrize(("perm", "axes"), [(None, "ntk"), ([1, 0, 2], "tnk")])
def test_transpose_batchmatmul(perm, axes):
    x, weight = rand(*[{"n": 2, "t": 3, "k": 16}[axis] for axis in axes]), rand(2, 16, 32)
    out = run("npu_transpose_batchmatmul", input=x, weight=weight, perm_x1=perm, perm_y=[1, 0, 2])
    assert_rounds_to(out, torch.einsum(f"{axes},nkv->tnv", x.double(), weight.double()))


def test_attention_update_joins_the_parts_of_a_softmax():
    scores, values = 20 * torch.randn(4, 9), torch.randn(9, 8)
    parts = list(zip(scores.split(3, 1), values.split(3), strict=True))
    arguments = {
        "lse": [s.logsumexp(-1) for s, _ in parts] + [torch.full((4,), torch.inf)],
        "local_out": [s.softmax(-1) @ v for s, v in parts] + [torch.zeros(4, 8)],
    }
    out, lse = run("npu_attention_update", **arguments, update_type=1)
    assert_rounds_to(out, scores.softmax(-1) @ values)
    assert_rounds_to(lse, scores.logsumexp(-1))
    assert run("npu_attention_update", **arguments, update_type=0)[1].isnan().all()


def test_attention_update_poisons_what_is_undefined():
    """Row 0 has only empty parts; row 1 has an empty part whose output is NaN."""
    lse = [torch.tensor([torch.inf, 0.0]), torch.tensor([torch.inf, torch.inf])]
    outs = [torch.zeros(2, 8), torch.tensor([[0.0], [torch.nan]]).repeat(1, 8)]
    out, merged = run("npu_attention_update", lse=lse, local_out=outs, update_type=1)
    assert out.isnan().all()
    assert merged.isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    ("p", "k", "kept"),
    [
        (None, 1, [2]),
        (None, 3, [0, 1, 2, 4]),  # A tie with the k-th stays.
        (0.6, None, [2, 4]),
        (0.0, None, [2]),
        (1.0, None, [0, 1, 2, 3, 4]),
        (0.55, 2, [2]),  # Top-p weighs what top-k has left.
    ],
)
def test_top_k_top_p(p, k, kept):
    logits = torch.tensor([[0.125, 0.125, 0.45, 0.05, 0.25]]).log()
    p, k = (None if p is None else torch.tensor([p])), (None if k is None else int32([k]))
    wanted = torch.full_like(logits, -torch.inf)
    wanted[0, kept] = logits[0, kept]
    assert torch.equal(run("npu_top_k_top_p", logits=logits, p=p, k=k), wanted)
