import gc
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from vllm_ascend_mtp.simulator.hccl import ProcessGroupHCCL, find_communicator, held_bytes
from vllm_ascend_mtp.simulator.rules import ContractError


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    program = Path(__file__).with_name("hccl_ranks.py")
    ranks = [subprocess.Popen([sys.executable, program, str(r), directory]) for r in range(3)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("mode", ["eager", "replayed"])
@pytest.mark.parametrize("rank", range(3))
def test_collectives_give_the_right_values(reports, mode, rank):
    assert reports[rank][mode] == {
        "SUM": [9],
        "AVG": [3],
        "PRODUCT": [24],
        "MIN": [2],
        "MAX": [4],
        "all_gather_single": [0, 1, 2],
        "all_gather": [0, 1, 2],
        "all_to_all_single": [rank, 10 + rank, 20 + rank],
        "all_to_all": [rank, 10 + rank, 20 + rank],
        "gather": [0, 1, 2] if rank == 1 else [-1, -1, -1],
        "reduce_scatter_single": [30 + 3 * rank],
        "reduce_scatter": [30 + 3 * rank],
        "scatter": [10 + rank],
        "broadcast": [2],
        "reduce": [3 if rank == 0 else rank],
        "uneven": [source for source in range(3) for _ in range(rank)],
        "large": [3, 3],
        "transfer": [7 if rank == 2 else rank],
    }


@pytest.mark.parametrize(
    ("scenario", "error"),
    [
        ("wrong_shape", r"rank 0 of 3 issued all_reduce.*\[2\].*rank 1 issued .*\[200000\]"),
        ("wrong_dtype", r"rank 0 .*float32.*rank 1 issued .*int32"),
        ("wrong_kind", r"rank 0 .*all_reduce.*rank 1 issued all_gather"),
        ("wrong_splits", r"rank 0 .*expects 8 bytes, but rank 1 sends 4"),
        ("wrong_graph", r"rank 0 .*\[2\] as call 2 .*rank 1 issued .*\[4\]"),
        ("absent", r"rank 0 .*all_reduce.*rank 1 did not join it within 0.5 s"),
        ("dead", r"rank 0 .*all_reduce.*rank [12] has gone away"),
    ],
)
def test_a_disagreement_is_an_error_that_names_both_sides(reports, scenario, error):
    assert re.search(error, reports[0][scenario])


def group_with(**hccl_config):
    options = ProcessGroupHCCL.Options()
    options.hccl_config = hccl_config
    return dist.new_group(backend="hccl", pg_options=options)


@pytest.fixture
def _one_rank():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
class TestOneRank:
    def test_collectives_are_counted_in_and_out_of_graphs(self, counted):
        x, graph = torch.ones(2, device="npu"), torch.npu.NPUGraph()
        with counted() as eager:
            dist.all_reduce(x)
        with counted() as capture, torch.npu.graph(graph):
            dist.all_reduce(x)
            dist.broadcast(x, 0)
        with counted() as replay:
            graph.replay()
        with counted() as barrier:
            dist.barrier(device_ids=[0])
        assert eager == {"collectives": 1, "launches": 1}
        assert "collectives" not in capture
        assert replay == {"collectives": 2, "launches": 1, "graph_replays": 1}
        assert barrier["host_waits"] == 1

    @pytest.mark.parametrize(
        ("call", "rule"),
        [
            (lambda x: dist.all_reduce(x.int(), dist.ReduceOp.BOR), "cannot reduce by BOR"),
            (lambda x: dist.all_reduce(x.view(torch.float64)), "cannot reduce torch.float64"),
            (lambda x: dist.all_reduce(x.t()), "only contiguous"),
            (lambda x: dist.all_gather_single(x, x[0]), "as large as the shards"),
            (lambda x: dist.all_gather_single(x, x.half()), "one dtype"),
            (lambda x: dist.all_gather_single(x, x.cpu()), "only device tensors"),
            (lambda x: dist.all_gather([x, x], x), "one tensor for each rank"),
            (lambda x: dist.all_to_all_single(x, x, [1], [1]), "must add up"),
        ],
    )
    def test_bad_arguments_fail(self, call, rule):
        with pytest.raises(ContractError, match=rule):
            call(torch.ones(2, 2, device="npu"))

    def test_bool_is_reduced(self):
        flags = torch.tensor([True, False]).npu()
        dist.all_reduce(flags)
        assert flags.tolist() == [True, False]

    def test_a_communicator_is_not_set_up_in_a_capture(self):
        x = torch.ones(2, device="npu")
        with pytest.raises(ContractError, match="first use"), torch.npu.graph(torch.npu.NPUGraph()):
            dist.all_reduce(x)

    def test_serving_allows_only_what_warm_up_carried(self, begin_serving):
        x, unused = torch.ones(3, device="npu"), dist.new_group()
        dist.all_reduce(x[:2])
        begin_serving()
        dist.all_reduce(x[:1])
        with pytest.raises(ContractError, match=r"12 bytes .* at most 8 bytes"):
            dist.all_reduce(x)
        with pytest.raises(ContractError, match="carried nothing"):
            dist.all_reduce(x[:1], group=unused)

    def test_a_communicator_is_found_by_its_name(self):
        backend = dist.new_group()._get_backend(torch.device("npu"))
        communicator = find_communicator(backend.get_hccl_comm_name(0))
        assert (communicator.rank, communicator.size) == (0, 1)
        with pytest.raises(ContractError, match="no live communicator"):
            find_communicator("hccl_none")

    @pytest.mark.parametrize(
        ("environment", "config", "megabytes"),
        [(None, {}, 400), ("30", {}, 60), ("30", {"hccl_buffer_size": 7}, 14)],
    )
    def test_a_group_in_use_holds_two_buffers_outside_the_allocator(
        self, monkeypatch, environment, config, megabytes
    ):
        if environment:
            monkeypatch.setenv("HCCL_BUFFSIZE", environment)
        x = torch.ones(2, device="npu")
        gc.collect()
        free, reserved, held = (
            torch.npu.mem_get_info()[0],
            torch.npu.memory_reserved(),
            held_bytes(),
        )
        group = group_with(**config)
        assert torch.npu.mem_get_info()[0] == free
        dist.all_reduce(x[:1], group=group)
        dist.all_reduce(x, group=group)
        assert free - torch.npu.mem_get_info()[0] == held_bytes() - held == megabytes << 20
        assert torch.npu.memory_reserved() == reserved
        dist.destroy_process_group(group)
        assert torch.npu.mem_get_info()[0] == free

    @pytest.mark.parametrize(
        ("config", "error", "message"),
        [
            ({"hccl_buffer_size": 1 << 20}, torch.OutOfMemoryError, "out of memory"),
            ({"hccl_buffer_size": 0}, ContractError, "must be 1 or more"),
            ({"hccl_buffer_size": "8"}, ContractError, "must be 1 or more"),
            ({"buffer_size": 8}, ContractError, "not simulated"),
        ],
    )
    def test_a_bad_buffer_fails_the_first_collective(self, config, error, message):
        group = group_with(**config)
        with pytest.raises(error, match=message):
            dist.all_reduce(torch.ones(2, device="npu"), group=group)
