"""One rank's share of a mixture of experts, through the plugin's own calls."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn import Parameter

from vllm_ascend_mtp.moe.experts import Experts, matrices
from vllm_ascend_mtp.moe.routing import route, sort_by_expert, sum_by_token

TOKENS, EXPERTS, TOP_K, HIDDEN = 9, 12, 4, 32
BF16 = torch.bfloat16


def draw(width, int8, experts=EXPERTS):
    """The two stacks as a checkpoint holds them, each with its scales."""
    torch.manual_seed(0)
    for shape in (experts, 2 * width, HIDDEN), (experts, HIDDEN, width):
        levels = torch.randint(-127, 128, shape, dtype=torch.int8)
        scale = torch.full(shape[:2], 2.0**-6 / 2 ** round(shape[2].bit_length() / 2))
        yield (levels, scale) if int8 else ((levels * scale[..., None]).to(BF16), None)


def experts_of(stacks, local):
    def place(tensor):
        return None if tensor is None else Parameter(tensor[local].to("npu"), requires_grad=False)

    return Experts(*(matrices(*map(place, stack), BF16, nz_mode=2) for stack in stacks))


def share(tokens, weights, ids, stacks, local):
    experts = experts_of(stacks, local)
    rows, row_of_choice, counts, scales = sort_by_expert(
        tokens.to("npu"), ids.to("npu"), EXPERTS, [local.start, local.stop], experts.up.takes_int8
    )
    return sum_by_token(experts(rows, scales, counts), row_of_choice, weights.to("npu")).cpu()


def exact_share(tokens, weights, ids, stacks, local):
    up, down = (w.double() if s is None else w.double() * s[..., None] for w, s in stacks)
    gate, value = torch.einsum("th,tkoh->tko", tokens.double(), up[ids]).chunk(2, -1)
    outputs = torch.einsum("tki,tkhi->tkh", F.silu(gate) * value, down[ids])
    mine = (local.start <= ids) & (ids < local.stop)
    return torch.einsum("tk,tkh->th", weights.double() * mine, outputs)


@pytest.mark.parametrize(
    ("width", "int8", "local"),
    [
        pytest.param(64, False, slice(4, 8), id="some experts are elsewhere"),
        pytest.param(64, True, slice(11, 12), id="one int8 expert is here"),
        pytest.param(88, False, slice(0, 12), id="a width that fills no tile"),
        pytest.param(88, True, slice(0, 12), id="an int8 width that fills no tile"),
        pytest.param(5312, True, slice(0, 2), id="too wide for the fused SwiGLU"),
    ],
)
def test_a_rank_sums_its_own_experts(width, int8, local):
    stacks = list(draw(width, int8))
    tokens = torch.randn(TOKENS, HIDDEN).to(BF16)
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K)
    expected = exact_share(tokens, weights, ids, stacks, local)
    out = share(tokens, weights, ids.int(), stacks, local)
    assert (out - expected).norm() < 0.03 * expected.norm()
    assert not out[~expected.any(1)].any()


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_ruined_token_goes_to_real_experts_and_leaves_the_others_exact(scoring, value):
    router = SimpleNamespace(
        top_k=TOP_K,
        scoring_func=scoring,
        renormalize=True,
        e_score_correction_bias=None,
        use_grouped_topk=True,
        num_expert_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
    )
    stacks, gate = list(draw(64, int8=True)), torch.randn(HIDDEN, EXPERTS).to(BF16)

    def layer(tokens):
        return share(tokens, *route(router, (tokens @ gate).to("npu")), stacks, slice(0, EXPERTS))

    tokens = torch.randn(TOKENS, HIDDEN).to(BF16)
    healthy = layer(tokens)
    tokens[0] = value
    assert torch.equal(layer(tokens)[1:], healthy[1:])
