"""MoE dispatch and combine: two real ranks on loopback, and the limits of each chip."""

import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.simulator.operators.support import (
    BF16,
    assert_refused,
    assert_rounds_to,
    int32,
    moved,
    operator,
    rand,
    zeros,
)
from vllm_ascend_mtp import simulator
from vllm_ascend_mtp.simulator.rules import ContractError

DISPATCH = "npu_moe_distribute_dispatch_v2"
COMBINE = "npu_moe_distribute_combine_v2"
EXPERTS, HIDDEN = 6, 32
A2, A3 = "Ascend910B3", "Ascend910_9391"


def group_arguments(group, rank):
    name = group._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    return {"group_ep": name, "ep_world_size": 2, "ep_rank_id": rank, "moe_expert_num": EXPERTS}


def combine_arguments(dispatched):
    rows, _, assist, _, received, _, row_scales = dispatched
    return {
        "expand_x": rows,
        "assist_info_for_combine": assist,
        "ep_send_counts": received,
        "expand_scales": row_scales,
    }


def check_round_trip(group, tokens, mask=None, global_bs=0, choose_from=EXPERTS):
    """Expert e multiplies by 2**e. Both ranks draw both batches, from the same seed."""
    rank = group["ep_rank_id"]
    xs = [rand(count, HIDDEN) for count in tokens]
    ids = [torch.rand(count, choose_from).topk(2).indices.int() for count in tokens]
    scales = torch.rand(max(tokens), 2)[: tokens[rank]]
    live = [torch.ones_like(i).bool() if mask is None else mask.view(len(i), -1) for i in ids]
    shared = group | moved({"expert_ids": ids[rank], "x_active_mask": mask}, "npu")
    shared["global_bs"] = global_bs

    dispatched = operator(DISPATCH)(xs[rank].to("npu"), **shared)
    rows, counts = dispatched[0].cpu(), dispatched[3].cpu()
    local = torch.arange(3) + 3 * rank
    arrivals = [
        torch.cat([x[((i == e) & on).any(1)] for x, i, on in zip(xs, ids, live, strict=True)])
        for e in local
    ]
    total = sum(map(len, arrivals))
    assert counts.tolist() == list(map(len, arrivals))
    assert rows.shape == (2 * max(tokens) * 2, HIDDEN)
    assert torch.equal(rows[:total], torch.cat(arrivals))
    assert rows[total:].isnan().all()

    rows[:total] *= (2**local).repeat_interleave(counts)[:, None].to(BF16)
    returning = combine_arguments(dispatched) | {"expand_x": rows.to("npu")}
    out = operator(COMBINE)(**returning, expert_scales=scales.to("npu"), **shared).cpu()
    exact = xs[rank].double() * (scales * live[rank] * 2 ** ids[rank]).sum(1, keepdim=True)
    active = live[rank].any(1)
    assert_rounds_to(out[active], exact[active])
    assert out[~active].isnan().all()


def check_replay(group):
    x, scales = moved([zeros(2, HIDDEN), torch.ones(2, 2)], "npu")
    ids = int32([[0, 1], [0, 1]]).to("npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dispatched = operator(DISPATCH)(x, ids, **group, expert_token_nums_type=0)
        returning = combine_arguments(dispatched)
        out = operator(COMBINE)(**returning, expert_ids=ids, expert_scales=scales, **group)
    x.copy_(rand(2, HIDDEN))
    ids.copy_(int32([[5, 0], [2, 3]]))
    graph.replay()
    assert torch.equal(out.cpu(), 2 * x.cpu())
    assert dispatched[3].tolist() == [2, 2, 4]


def check_quantized(group):
    x, ids = rand(2, HIDDEN), int32([[0, 3], [4, 1]])
    dispatched = operator(DISPATCH)(*moved([x, ids], "npu"), **group, quant_mode=2)
    rows, scales = moved(dispatched[:2], "cpu")
    arrived = x[[0, 0, 1, 1]].float()
    assert rows.dtype == torch.int8
    torch.testing.assert_close(scales[:4], arrived.abs().amax(1) / 127)
    assert (rows[:4] - arrived / scales[:4, None]).abs().max() <= 0.5001
    assert scales[4:].isnan().all()


def check_shared_expert(group):
    x, shared = rand(2, 1024), rand(2, 1024)
    ids, scales = moved([int32([[0, 3], [4, 1]]), torch.ones(2, 2)], "npu")
    with mock.patch.object(torch.npu, "get_device_name", return_value=A3):
        returning = combine_arguments(operator(DISPATCH)(x.to("npu"), ids, **group))
        returning |= {"expert_scales": scales, "shared_expert_x": shared.to("npu")}
        out = operator(COMBINE)(**returning, expert_ids=ids, **group)
    assert torch.equal(out.cpu(), 2 * x + shared)


def check_refusals(group):
    rank = group["ep_rank_id"]
    legal = group | {"x": zeros(2, HIDDEN), "expert_ids": int32([[0, 1], [5, 1]])}
    assert_refused(DISPATCH, legal | {"ep_rank_id": 1 - rank}, "must be the group's")

    shared = moved({name: value for name, value in legal.items() if name != "x"}, "npu")
    returning = combine_arguments(operator(DISPATCH)(**moved(legal, "npu")))
    returning = moved(returning | shared, "cpu") | {"expert_scales": torch.ones(2, 2)}
    for change, message in [
        ({"expert_ids": int32([[0, 1], [4, 1]])}, "must be those of one dispatch"),
        ({"ep_send_counts": int32([9] * EXPERTS)}, "total of ep_send_counts must be in 0..8"),
        ({"ep_send_counts": int32([8] * EXPERTS)}, "ranks in assist_info_for_combine"),
    ]:
        assert_refused(COMBINE, returning | change, message)

    with mock.patch.dict(os.environ, HCCL_BUFFSIZE="300"):
        assert_refused(DISPATCH, legal, "the group's buffer must be HCCL_BUFFSIZE")

    uneven = legal | {name: legal[name][: 1 + rank] for name in ("x", "expert_ids")}
    with pytest.raises(ContractError, match="same collectives in the same order"):
        operator(DISPATCH)(**moved(uneven, "npu"))

    dist.all_reduce(zeros(1).to("npu"))
    assert_refused(DISPATCH, legal, "no other collective may use the group")


def run_rank(rank, store_path):
    simulator.install()
    torch.npu.set_device(rank)
    torch.default_generator.manual_seed(0)
    dist.init_process_group("hccl", store=dist.FileStore(store_path, 2), rank=rank, world_size=2)
    group = group_arguments(dist.group.WORLD, rank)
    check_round_trip(group, (5, 5))
    check_round_trip(group, (5, 5), choose_from=3)
    check_round_trip(group, (2, 7), global_bs=14)
    check_round_trip(group, (3, 3), mask=torch.tensor([True, True, False]))
    check_round_trip(group, (3, 3), mask=torch.tensor([[0, 0], [1, 0], [1, 1]]).bool())
    check_replay(group)
    check_quantized(group)
    check_shared_expert(group)
    check_refusals(group)
    dist.destroy_process_group()


def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (str(tmp_path / "store"),), nprocs=2)


def sized(tokens=2, hidden=1024, choices=2, **others):
    ids = torch.arange(choices, dtype=torch.int32).repeat(tokens, 1)
    group = {"group_ep": "ep", "ep_world_size": 2, "ep_rank_id": 0, "moe_expert_num": 32}
    return {"x": zeros(tokens, hidden), "expert_ids": ids} | group | others


HIERARCHY = {"comm_alg": "hierarchy", "ep_world_size": 16, "expert_scales": torch.ones(2, 2)}


@pytest.fixture
def use_chip(monkeypatch):
    simulator.install()
    return lambda chip: monkeypatch.setattr(torch.npu, "get_device_name", lambda: chip)


@pytest.mark.parametrize(
    ("chip", "arguments", "message"),
    [
        (A2, sized(x=zeros(2, 32, dtype=torch.float32)), "x must have dtype"),
        (A2, sized(x=zeros(3, 32)), "x must have shape"),
        (A2, sized(expert_ids=torch.tensor([[0, 1]] * 2)), "expert_ids must have dtype"),
        (A2, sized(expert_ids=int32([[0, 32]] * 2)), "expert_ids must be in 0..31, got 32"),
        (A2, sized(expert_ids=int32([[3, 3]] * 2)), "a token's experts must differ"),
        (A2, sized(choices=17), "k must be in 1..16"),
        (A2, sized(tokens=257), "tokens per rank must be in 1..256"),
        (A2, sized(hidden=48), "multiple of 32"),
        (A2, sized(hidden=7200), "hidden size on A2 must be in 1..7168"),
        (A2, sized(group_ep=""), "length of group_ep"),
        (A2, sized(ep_world_size=12), "ep_world_size on A2"),
        (A2, sized(ep_rank_id=2), "ep_rank_id must be in 0..1"),
        (A2, sized(moe_expert_num=33), "must divide moe_expert_num"),
        (A2, sized(moe_expert_num=2048), "moe_expert_num must be in 1..1024"),
        (A2, sized(global_bs=2), "global_bs must be 0 or"),
        (A2, sized(global_bs=5), "global_bs must be 0 or"),
        (A2, sized(global_bs=4, x_active_mask=torch.tensor([True, False])), "no token may be"),
        (A2, sized(x_active_mask=torch.tensor([False, True])), "every True before any False"),
        (A2, sized(x_active_mask=int32([1, 1])), "x_active_mask must have dtype"),
        (A2, sized(expert_scales=zeros(2, 2)), "expert_scales must have dtype"),
        (A2, sized(expert_token_nums_type=2), "expert_token_nums_type must be one of"),
        (A2, sized(quant_mode=1), "quant_mode must be one of"),
        (A2, sized(comm_alg="fullmesh_v1"), "comm_alg on A2"),
        (A2, sized(comm_alg="hierarchy"), "ep_world_size for hierarchy"),
        (A2, sized(**HIERARCHY) | {"expert_scales": None}, "needs expert_scales"),
        (A2, sized(**HIERARCHY, x_active_mask=torch.ones(2).bool()), "takes no x_active_mask"),
        (A2, sized(**HIERARCHY, moe_expert_num=528), "moe_expert_num must be in 1..512"),
        (A3, sized(hidden=256), "hidden size on A3 must be in 1024..8192"),
        (A3, sized(tokens=513), "tokens per rank must be in 1..512"),
        (A3, sized(ep_world_size=1), "ep_world_size on A3"),
        (A3, sized(comm_alg="fullmesh"), "comm_alg on A3"),
        (A3, sized(expert_scales=torch.ones(2, 2)), "takes no expert_scales"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dispatch_rule(use_chip, chip, arguments, message):
    use_chip(chip)
    assert_refused(DISPATCH, arguments, message)


@pytest.mark.parametrize(
    ("chip", "change", "message"),
    [
        (A2, {"expand_x": zeros(4, 1024)}, "expand_x must have shape [8, *]"),
        (A2, {"assist_info_for_combine": int32([0])}, "assist_info_for_combine must have shape"),
        (A2, {"ep_send_counts": int32([0])}, "at least 32 entries"),
        (A2, {"expert_scales": zeros(2, 2)}, "expert_scales must have dtype"),
        (A2, {"expand_scales": None}, "A2 needs dispatch's expand_scales"),
        (A2, {"shared_expert_x": zeros(2, 1024)}, "A2 takes no shared_expert_x"),
        (A3, {"shared_expert_x": zeros(8, 1024)}, "shared_expert_x must have shape [2, 1024]"),
        (A3, {"comm_alg": "fullmesh_v1"}, "only dispatch takes"),
    ],
)
def test_combine_rule(use_chip, chip, change, message):
    use_chip(chip)
    arguments = sized()
    arguments |= combine_arguments(operator(DISPATCH)(**moved(arguments, "meta")))
    del arguments["x"]
    with pytest.raises(ContractError, match=re.escape(message)):
        operator(COMBINE)(**moved(arguments | {"expert_scales": torch.ones(2, 2)} | change, "meta"))


@pytest.mark.parametrize(
    ("chip", "arguments", "megabytes"),
    [
        (A2, sized(tokens=256, hidden=4096), 20),
        (A2, sized(**HIERARCHY, hidden=8192), 10),
        (A3, sized(tokens=256), 44),
    ],
)
def test_hccl_buffer_must_cover_the_exchange(use_chip, monkeypatch, chip, arguments, megabytes):
    use_chip(chip)
    monkeypatch.setenv("HCCL_BUFFSIZE", str(megabytes - 1))
    with pytest.raises(ContractError, match=f"HCCL_BUFFSIZE must be at least {megabytes} "):
        operator(DISPATCH)(**moved(arguments, "meta"))
    monkeypatch.setenv("HCCL_BUFFSIZE", str(megabytes))
    assert len(operator(DISPATCH)(**moved(arguments, "meta"))) == 7


def test_environment_selects_the_hierarchy_algorithm(use_chip, monkeypatch):
    use_chip(A2)
    monkeypatch.setenv("HCCL_INTRA_PCIE_ENABLE", "1")
    monkeypatch.setenv("HCCL_INTRA_ROCE_ENABLE", "0")
    assert_refused(DISPATCH, sized(ep_world_size=16), "the hierarchy algorithm needs expert_scales")
    for fullmesh in (sized(ep_world_size=8), sized(ep_world_size=16, comm_alg="fullmesh")):
        assert len(operator(DISPATCH)(**moved(fullmesh, "meta"))) == 7
