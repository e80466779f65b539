"""Which exchange tokens take, in what buffer, and whether the operator and the clock agree."""

import pytest
import torch
import torch_npu

from vllm_ascend_mtp.moe.exchange import Dispatch
from vllm_ascend_mtp.simulator.clock.forms import Work
from vllm_ascend_mtp.simulator.clock.pricing import Pricer, chip_of
from vllm_ascend_mtp.simulator.rules import ContractError

A2, A3 = "Ascend910B3", "Ascend910_9392"


def deepseek(chip, ranks, experts=256, hidden=7168):
    return Dispatch(chip, ranks, experts, top_k=8, hidden=hidden, graph_tokens=64)


@pytest.fixture
def environment(monkeypatch):
    def arrange(buffer_mb, across_nodes):
        monkeypatch.setenv("HCCL_BUFFSIZE", str(buffer_mb))
        monkeypatch.setenv("HCCL_INTRA_PCIE_ENABLE", str(int(across_nodes)))
        monkeypatch.setenv("HCCL_INTRA_ROCE_ENABLE", "0")

    return arrange


LIMITS = [
    (deepseek(A2, 16), 200, False, 56, "HCCL_BUFFSIZE is 200, and the largest graph needs 228"),
    (deepseek(A2, 16), 200, True, 53, "HCCL_BUFFSIZE is 200, and the largest graph needs 238"),
    (deepseek(A2, 16), 4096, False, 256, "at most 256"),
    (deepseek(A2, 16), 4096, True, 512, "at most 512"),
    (deepseek(A2, 8), 4096, True, 256, "at most 256"),
    (deepseek(A2, 128), 4096, True, 256, "at most 256"),
    (deepseek(A2, 16, experts=1024), 4096, True, 256, "at most 256"),
    (deepseek(A2, 6), 200, False, 0, "8 of 256 experts on 6 ranks"),
    (deepseek(A2, 12, experts=24), 200, False, 0, "8 of 24 experts on 12 ranks"),
    (deepseek(A2, 16, hidden=8192), 200, False, 0, "a hidden size of 8192"),
    (deepseek(A3, 12, experts=24), 4096, False, 512, "at most 512"),
    (deepseek(A3, 32), 200, True, 26, "HCCL_BUFFSIZE is 200, and the largest graph needs 480"),
    (deepseek(A3, 32, hidden=256), 200, False, 0, "a hidden size of 256"),
]


@pytest.mark.simulated
@pytest.mark.parametrize(("dispatch", "buffer_mb", "across_nodes", "most", "reason"), LIMITS)
def test_the_limit_is_the_last_batch_that_the_operator_takes(
    environment, monkeypatch, dispatch, buffer_mb, across_nodes, most, reason
):
    environment(buffer_mb, across_nodes)
    monkeypatch.setattr(torch.npu, "get_device_name", lambda: dispatch.chip)

    def send(tokens):
        weights = torch.empty(tokens, dispatch.top_k, device="meta")
        x = weights.new_empty(tokens, dispatch.hidden, dtype=torch.bfloat16)
        torch_npu.npu_moe_distribute_dispatch_v2(
            *(x, weights.int(), "group", dispatch.ranks, 0, dispatch.experts),
            expert_scales=weights if dispatch.chip == A2 else None,
            comm_alg=dispatch.algorithm,
        )

    assert dispatch.limit()[0] == most
    assert reason in dispatch.limit()[1]
    if most:
        send(most)
    with pytest.raises(ContractError):
        send(most + 1)


@pytest.mark.parametrize("chip", [A2, A3])
@pytest.mark.parametrize("ranks", [2, 4, 8, 16, 32, 64, 128])
def test_a_long_prefill_takes_the_exchange_that_the_clock_finds_faster(chip, ranks):
    dispatch, tokens, pricer = deepseek(chip, ranks), 2048, Pricer(chip_of(chip))

    def time(out, back, rows):
        """Rows go out in int8, and come back in bf16."""
        messages = (out, rows * dispatch.hidden), (back, 2 * rows * dispatch.hidden)
        return sum(
            pricer.price(kind, f"{kind}_{ranks}", Work(ranks=ranks, sent=size)).microseconds
            for kind, size in messages
        )

    gathering = time("all_gather", "reduce_scatter", tokens * ranks)
    sending = time("all_to_all", "all_to_all", tokens * dispatch.top_k)
    # Arrivals are sorted again by expert, and their results by rank. Each is read and written.
    sorted_again = Work(2 * (1 + 2) * tokens * dispatch.top_k * dispatch.hidden, width=7168)
    sending += pricer.price("sort", "copy", sorted_again).microseconds
    assert (tokens > dispatch.most_gathered()) == (sending < gathering)
