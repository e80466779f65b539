"""The MoE operators on one rank against a loop over tokens."""

import pytest
import torch

from tests.simulator.operators.support import BF16, assert_rounds_to, int32, rand, run
from vllm_ascend_mtp.simulator.rules import ContractError


def top(scores, candidates, count):
    return sorted(candidates, key=lambda index: -scores[index])[:count]


@pytest.mark.parametrize("sigmoid", [0, 1])
@pytest.mark.parametrize("top_two", [0, 1])
@pytest.mark.parametrize("k_group", [2, 4])
def test_gating(sigmoid, top_two, k_group):
    x, bias = rand(20, 16), rand(16) / 4
    weights, ids, scores = run(
        "npu_moe_gating_top_k",
        x=x,
        k=3,
        bias=bias,
        k_group=k_group,
        group_count=4,
        group_select_mode=top_two,
        norm_type=sigmoid,
        out_flag=True,
        routed_scaling_factor=2.5,
    )
    exact = x.double().sigmoid() if sigmoid else x.double().softmax(-1)
    assert_rounds_to(scores, exact)
    for token, row in enumerate(exact):
        biased = (row + bias).tolist()
        strength = [sum(sorted(biased[4 * g : 4 * g + 4])[3 - top_two :]) for g in range(4)]
        groups = top(strength, range(4), k_group)
        chosen = top(biased, [expert for expert in range(16) if expert // 4 in groups], 3)
        assert ids[token].tolist() == chosen
        assert_rounds_to(weights[token], 2.5 * row[chosen] / (row[chosen].sum() if sigmoid else 1))


def test_gating_breaks_ties_by_index_and_promises_no_expert_for_nan():
    x = torch.tensor([[torch.nan], [0.0]]).repeat(1, 16)
    weights, ids, scores = run("npu_moe_gating_top_k", x=x, k=3, k_group=2, group_count=4)
    assert ids.tolist() == [[2**31 - 1] * 3, [0, 1, 2]]
    assert weights.isnan().any(-1).tolist() == [True, False]
    assert scores.isnan().all()


def test_init_routing_sorts_stably_and_poisons_the_rest():
    x, scale = rand(3, 8), torch.rand(3)
    arguments = {
        "x": x,
        "expert_idx": int32([[2, 0], [1, 2], [4, 1]]),
        "scale": scale,
        "expert_num": 5,
        "active_expert_range": [1, 4],
    }
    counted = {"expert_tokens_num_flag": True, "expert_tokens_num_type": 1}
    rows, index, counts, scales = run("npu_moe_init_routing_v2", **arguments, **counted)
    assert torch.equal(rows[:4], x[[1, 2, 0, 1]])
    assert torch.equal(scales[:4], scale[[1, 2, 0, 1]])
    assert rows[4:].isnan().all()
    assert scales[4:].isnan().all()
    assert index.tolist() == [2, -1, 0, 3, -1, 1]
    assert counts.tolist() == [2, 2, 0]
    _, index, counts, _ = run("npu_moe_init_routing_v2", **arguments, row_idx_type=1)
    assert index.tolist() == [2, 5, 0, 3, 2**31 - 1, 2**31 - 1]
    assert counts.item() == 2**63 - 1


def test_init_routing_makes_room_for_counted_rows_and_drops_none():
    x, ids = rand(3, 8), int32([[2, 0], [1, 2], [4, 1]])
    arguments = {"x": x, "expert_idx": ids, "expert_num": 5, "active_expert_range": [1, 4]}
    rows, index, _, scales = run("npu_moe_init_routing_v2", **arguments, active_num=4)
    assert torch.equal(rows, x[[1, 2, 0, 1]])
    assert (len(index), len(scales)) == (6, 4)
    with pytest.raises(ContractError, match="would drop some of 4 rows"):
        run("npu_moe_init_routing_v2", **arguments, active_num=3)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("groups", "kind"), [([2, 2, 5], 0), ([2, 0, 3], 1)])
def test_grouped_matmul(transposed, groups, kind):
    x, weight = rand(7, 8), rand(3, 6, 8).mT if transposed else rand(3, 8, 6)
    (out,) = run(
        "npu_grouped_matmul",
        x=[x],
        weight=[weight],
        group_list=torch.tensor(groups),
        split_item=2,
        group_type=0,
        group_list_type=kind,
        output_dtype=BF16,
    )
    exact = torch.einsum("mk,mkn->mn", x[:5].double(), weight[[0, 0, 2, 2, 2]].double())
    assert_rounds_to(out[:5], exact)
    assert out[5:].isnan().all()


@pytest.mark.parametrize("mode", [0, 2, 3])
def test_finalize_routing(mode):
    rows, scales, skip1, skip2 = rand(6, 8), rand(3, 2), rand(3, 8), rand(3, 8)
    index = int32([[4, 1], [0, 5], [3, 2]])
    out = run(
        "npu_moe_finalize_routing",
        expanded_permuted_rows=rows.view(2, 3, 8) if mode == 3 else rows,
        skip1=skip1,
        skip2=skip2,
        bias=None,
        scales=scales,
        expanded_src_to_dst_row=(index if mode else index.T).flatten(),
        export_for_source_row=None,
        drop_pad_mode=mode,
    )
    exact = torch.einsum("tk,tkh->th", scales.double(), rows[index].double()) + skip1 + skip2
    assert_rounds_to(out, exact)


@pytest.mark.parametrize("local", [range(6), range(2, 4), range(5, 6)])
def test_operators_chain_into_one_ranks_share_of_a_layer(local):
    x, weight, scales = rand(9, 8), rand(6, 8, 8), rand(9, 2)
    ids = torch.rand(9, 5).topk(2).indices.int()
    rows, index, totals, _ = run(
        "npu_moe_init_routing_v2",
        x=x,
        expert_idx=ids,
        expert_num=6,
        expert_tokens_num_flag=True,
        active_expert_range=[local.start, local.stop],
    )
    (rows,) = run(
        "npu_grouped_matmul",
        x=[rows],
        weight=[weight[local.start : local.stop]],
        group_list=totals,
        split_item=2,
        group_type=0,
    )
    out = run(
        "npu_moe_finalize_routing",
        expanded_permuted_rows=rows[None],
        skip1=None,
        skip2=None,
        bias=None,
        scales=scales,
        expanded_src_to_dst_row=index,
        export_for_source_row=None,
        drop_pad_mode=3,
    )
    products = torch.einsum("th,tkhn->tkn", x.double(), weight[ids].double()).to(BF16)
    share = scales.double() * ((ids >= local.start) & (ids < local.stop))
    assert_rounds_to(out, torch.einsum("tk,tkn->tn", share, products.double()))
