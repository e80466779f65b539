"""Which calls make the host wait, and what else the probe counts."""

import threading

import pytest
import torch
import torch_npu

from vllm_ascend_mtp.simulator.rules import ContractError

WAITS = {
    "item": lambda x, event: x[0].item(),
    "truth": lambda x, event: bool(x[0]),
    "equal": lambda x, event: torch.equal(x, x),
    "tolist": lambda x, event: x.tolist(),
    "to_host": lambda x, event: x.cpu(),
    "from_host": lambda x, event: torch.tensor([1], device="npu"),
    "blocking_pinned": lambda x, event: torch.ones(2, pin_memory=True).npu(),
    "unpinned_source": lambda x, event: x.copy_(torch.ones(2), non_blocking=True),
    "unpinned_target": lambda x, event: torch.ones(2).copy_(x, non_blocking=True),
    "strided_pinned": lambda x, event: x.copy_(torch.ones(4, pin_memory=True)[::2], True),
    "nonzero": lambda x, event: x.nonzero(),
    "mask_read": lambda x, event: x[x > 0],
    "mask_write": lambda x, event: x.index_put_((x > 0,), x.clone()),
    "masked_select": lambda x, event: x.masked_select(x > 0),
    "unique": lambda x, event: x.unique(),
    "bincount": lambda x, event: x.bincount(),
    "repeat_interleave": lambda x, event: x.repeat_interleave(x),
    "host_indices": lambda x, event: x[torch.tensor([0])],
    "list_indices": lambda x, event: x[[0, 1]],
    "device": lambda x, event: torch.accelerator.synchronize(),
    "stream": lambda x, event: torch.npu.current_stream().synchronize(),
    "event": lambda x, event: event.synchronize(),
}


@pytest.fixture
def operands():
    return torch.ones(2, dtype=torch.long, device="npu"), torch.npu.current_stream().record_event()


@pytest.mark.parametrize("name", WAITS)
def test_it_is_one_host_wait(name, operands, counted):
    with counted() as counts:
        WAITS[name](*operands)
    assert counts["host_waits"] == 1


@pytest.mark.parametrize("name", WAITS)
def test_it_fails_during_a_capture(name, operands):
    with (
        pytest.raises(ContractError, match="illegal during a graph capture"),
        torch.npu.graph(torch.npu.NPUGraph()),
    ):
        WAITS[name](*operands)


def test_a_scalar_read_is_not_a_launch(operands, counted):
    with counted() as counts:
        WAITS["item"](*operands)
    assert counts == {"host_waits": 1}


def test_pinned_copies_do_not_wait(counted):
    host = torch.arange(4).pin_memory()
    with counted() as counts:
        there = torch.from_numpy(host.numpy()[1:]).to("npu", non_blocking=True)
        back = there.to("cpu", non_blocking=True)
    assert counts == {"launches": 2}
    assert back.is_pinned()
    assert back.tolist() == [1, 2, 3]
    assert not torch.ones(2).is_pinned()


def test_views_and_allocations_are_not_launches(counted):
    with counted() as counts:
        x = torch.empty(4, 4, device="npu")
        x.view(-1)[2:].reshape(2, 7).t().unsqueeze(0).expand(3, -1, -1).unbind()
        x.record_stream(torch.npu.Stream())
    assert counts == {}


def test_model_work_outside_a_graph_is_told_apart(counted):
    x = torch.ones(16, 16, device="npu")

    def step():
        torch_npu.npu_rms_norm(x @ x + 1, x[0])

    graph = torch.npu.NPUGraph()
    with counted() as eager:
        step()
    with counted() as capture, torch.npu.graph(graph):
        step()
    with counted() as replay:
        graph.replay()
    assert eager == {"launches": 3, "eager_model_launches": 2}
    assert capture == {"graph_captures": 1, "host_waits": 1}
    assert replay == {"launches": 1, "graph_replays": 1}


def test_another_threads_waits_are_its_own(counted):
    event = torch.npu.Event()
    with counted() as counts:
        event.record()
        collector = threading.Thread(target=event.synchronize)
        collector.start()
        collector.join()
    assert counts == {"event_records": 1}
