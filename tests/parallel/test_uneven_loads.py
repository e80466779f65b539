"""Three ranks with 5, 4 and 4 experts, on routings that no trained router would give."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.harness.memory import memory_baseline
from tests.harness.preloaded import Preloaded
from tests.harness.server import ENVIRONMENT, ROOT

pytestmark = [pytest.mark.ranks, pytest.mark.slow, pytest.mark.simulated]

RANKS, EXPERTS, TOP_K, HIDDEN, MOST = 3, 13, 4, 32, 30
LOADS = {
    # Each rank's tokens, and the experts that they choose among.
    "even": ((MOST, MOST, MOST), range(EXPERTS)),
    "one token a rank": ((1, 1, 1), range(EXPERTS)),
    "ranks that run out of tokens": ((1, MOST, 2), range(EXPERTS)),
    "all for the last rank": ((MOST, MOST, MOST), range(9, EXPERTS)),
    "none for the first rank": ((MOST, 7, 12), range(5, 11)),
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    log = folder / "log"
    ranks = [
        Preloaded("tests.parallel.test_uneven_loads", [folder, rank], ENVIRONMENT, ROOT, log, log)
        for rank in range(RANKS)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * RANKS, log.read_text()
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("rows", ["bf16", "int8"])
@pytest.mark.parametrize("exchange", ["all-to-all", "gather"])
def test_no_token_is_lost_and_no_load_outgrows_the_warm_up(reports, exchange, rows, load):
    outcomes = [report[f"{exchange}, {rows}, {load}"] for report in reports]
    for outcome in outcomes:
        assert outcome["worst token's error"] < 0.05
        assert outcome["memory over the warm-up's"] <= 1
    assert len({outcome["yields"] for outcome in outcomes}) == 1


def test_a_lone_sender_gets_no_more_rows_back_than_the_warm_up_sent(reports):
    assert [report["rows back over the warm-up's"] <= 1 for report in reports] == [True] * RANKS


class Group:
    """What the exchanges use of vLLM's."""

    world_size, device_group = RANKS, None

    def __init__(self, rank):
        self.rank_in_group = rank

    def all_gather(self, own, dim):
        whole = own.new_empty(RANKS * len(own), *own.shape[1:])
        dist.all_gather_single(whole, own)
        return whole

    def reduce_scatter(self, whole, dim):
        own = whole.new_empty(len(whole) // RANKS, *whole.shape[1:])
        dist.reduce_scatter_single(own, whole)
        return own


def with_peak(work, *args, **options):
    before = memory_baseline()
    return work(*args, **options), torch.npu.max_memory_allocated() - before


def run_rank(folder, rank):
    import vllm_ascend_mtp

    vllm_ascend_mtp.register()
    from tests.parallel.test_local_experts import draw, exact_share, experts_of
    from vllm_ascend_mtp.moe import all_to_all, gather
    from vllm_ascend_mtp.simulator import runtime

    torch.npu.set_device(rank)
    dist.init_process_group("hccl", (folder / "store").as_uri(), rank=rank, world_size=RANKS)
    runtime.native().run_late(rank + 1)
    all_to_all.ROUND_TOKENS, gather.SMALL_WORKSPACE, gather.MOST_GATHERED_TOKENS = 8, 0, 96
    sender = all_to_all.AllToAll(Group(rank), EXPERTS, TOP_K, MOST)
    sizes = {"num_experts": EXPERTS, "experts_per_token": TOP_K, "hidden_dim": HIDDEN}
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(data_parallel_size=RANKS),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=MOST),
    )
    moe = SimpleNamespace(ep_size=RANKS, ep_rank=rank, **sizes)
    gatherer = gather.Gather([Group(rank)], moe, config)

    def send(experts, most, tokens, weights, ids):
        stages, yields = sender.run(experts, most, tokens, weights, ids), 0
        try:
            while True:
                next(stages)
                yields += 1
        except StopIteration as end:
            return end.value, yields

    def take_all(experts, most, tokens, weights, ids, fullest=False):
        routed = (part[:most] for part in (weights, ids, tokens))
        return gatherer.run_routed(experts, *routed, counted=True, fullest=fullest), 0

    def routed(among):
        weights, ids = torch.rand(MOST, len(among)).topk(TOP_K)
        return torch.randn(MOST, HIDDEN).bfloat16(), weights, (ids + among.start).int()

    report = {}
    for rows in ("bf16", "int8"):
        stacks = list(draw(64, rows == "int8", EXPERTS))
        experts = experts_of(stacks, slice(*gatherer.local))
        torch.manual_seed(rank)
        blank = [part.to("npu") for part in routed(range(EXPERTS))]
        warm_up = {
            send: with_peak(sender.run_fullest, experts, blank[0], 1)[1],
            take_all: with_peak(take_all, experts, MOST, *blank, fullest=True)[1],
        }
        for load, (counts, among) in LOADS.items():
            inputs, own = routed(among), counts[rank]
            wanted = exact_share(*inputs, stacks, slice(0, EXPERTS))[:own]
            for name, run, given in ("all-to-all", send, own), ("gather", take_all, MOST):
                on_device = [part[:given].to("npu") for part in inputs]
                (out, yields), peak = with_peak(run, experts, max(counts), *on_device)
                errors = (out.cpu()[:own] - wanted).norm(dim=1) / wanted.norm(dim=1)
                report[f"{name}, {rows}, {load}"] = {
                    "worst token's error": errors.max().item(),
                    "memory over the warm-up's": peak / warm_up[run],
                    "yields": yields,
                }
    # Spread evenly, one rank's rows fit every receiver, but all of them come back to that rank.
    sender.most_rows, swap, sizes = 6 * TOP_K, sender._swap, []
    sender._swap = lambda parcel, *splits: sizes.extend(map(sum, splits)) or swap(parcel, *splits)
    send(experts, 8, *(part[: 1 if rank else 8].to("npu") for part in routed(range(EXPERTS))))
    report["rows back over the warm-up's"] = max(sizes) / sender.most_rows
    (folder / f"{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
