"""One rank of the HCCL tests: `python hccl_ranks.py RANK DIRECTORY` writes what it saw there."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from vllm_ascend_mtp import simulator
from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.rules import ContractError

RANKS = 3


def full(size, value, dtype=torch.float32):
    return torch.full((size,), value, dtype=dtype, device="npu")


def every_collective(rank, group):
    seen = {}
    for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX"):
        seen[name] = full(1, rank + 2, torch.bfloat16)
        dist.all_reduce(seen[name], getattr(dist.ReduceOp, name), group)
    mine, ramp = full(1, rank), torch.arange(RANKS, device="npu") + 10.0 * rank
    for name in ("all_gather_single", "all_gather", "all_to_all_single", "all_to_all", "gather"):
        seen[name] = full(RANKS, -1)
    for name in ("reduce_scatter_single", "reduce_scatter", "scatter", "broadcast", "reduce"):
        seen[name] = mine.clone()
    dist.all_gather_single(seen["all_gather_single"], mine, group)
    dist.all_gather(list(seen["all_gather"].split(1)), mine, group)
    dist.all_to_all_single(seen["all_to_all_single"], ramp, group=group)
    dist.all_to_all(list(seen["all_to_all"].split(1)), list(ramp.split(1)), group)
    dist.gather(mine, list(seen["gather"].split(1)) if rank == 1 else None, 1, group)
    dist.reduce_scatter_single(seen["reduce_scatter_single"], ramp, group=group)
    dist.reduce_scatter(seen["reduce_scatter"], list(ramp.split(1)), group=group)
    dist.scatter(seen["scatter"], list(ramp.split(1)) if rank == 1 else None, 1, group)
    dist.broadcast(seen["broadcast"], 2, group, async_op=True).wait()
    dist.reduce(seen["reduce"], 0, group=group)
    seen["uneven"] = full(RANKS * rank, -1)
    dist.all_to_all_single(seen["uneven"], full(3, rank), [rank] * RANKS, [0, 1, 2], group)
    large = full(100_000, rank)
    dist.all_reduce(large, group=group)
    seen["large"] = torch.stack(large.aminmax())
    seen["transfer"] = mine.clone()
    if rank == 0:
        dist.send(mine + 7, 2, group)
    elif rank == 2:
        dist.recv(seen["transfer"], 0, group)
    return seen


def eager(rank, group):
    seen = every_collective(rank, group)
    dist.barrier(group)
    return {name: tensor.tolist() for name, tensor in seen.items()}


def replayed(rank, group):
    dist.barrier(group)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        seen = every_collective(rank, group)
    graph.replay()
    graph.replay()
    return {name: tensor.tolist() for name, tensor in seen.items()}


def wrong_shape(rank, group):
    dist.all_reduce(full(200_000 if rank == 1 else 2, 0), group=group)


def wrong_dtype(rank, group):
    dist.all_reduce(full(2, 0, torch.int32 if rank == 1 else torch.float32), group=group)


def wrong_kind(rank, group):
    if rank == 1:
        dist.all_gather_single(full(RANKS, 0), full(1, 0), group)
    else:
        dist.all_reduce(full(1, 0), group=group)


def wrong_splits(rank, group):
    expected = [1, 2, 1] if rank == 0 else [1, 1, 1]
    dist.all_to_all_single(full(sum(expected), 0), full(RANKS, 0), expected, [1] * RANKS, group)


def wrong_graph(rank, group):
    dist.barrier(group)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dist.all_reduce(full(4 if rank == 1 else 2, 0), group=group)
    graph.replay()


def absent(rank, group):
    if rank == 0:
        dist.all_reduce(full(2, 0), group=group)


def dead(rank, group):
    if rank != 1:
        dist.all_reduce(full(2, 0), group=group)


def main(rank, directory):
    simulator.install()
    torch.npu.set_device(rank)
    store = dist.FileStore(str(directory / "store"), RANKS)
    os.environ["HCCL_BUFFSIZE"] = "1"  # A dozen groups of the default size would fill the device.
    dist.init_process_group("hccl", store=store, rank=rank, world_size=RANKS)
    report = {}

    def run(scenario, group):
        try:
            report[scenario.__name__] = scenario(rank, group)
        except ContractError as error:
            report[scenario.__name__] = str(error)
        (directory / f"{rank}.json").write_text(json.dumps(report))

    wrong = (wrong_shape, wrong_dtype, wrong_kind, wrong_splits, wrong_graph)
    for scenario in (eager, replayed, *wrong):
        run(scenario, dist.new_group(backend="hccl"))
        dist.barrier()

    os.environ["VLLM_ASCEND_MTP_SIM_HCCL_TIMEOUT_S"] = "0.5"
    runtime.settings.cache_clear()
    run(absent, dist.new_group())
    dist.barrier()
    # Rank 1 leaves with its groups still open.
    run(dead, dist.group.WORLD)
    if rank != 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
