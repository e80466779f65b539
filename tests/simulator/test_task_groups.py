import pytest
import torch
import torch_npu

from vllm_ascend_mtp.simulator.rules import ContractError


class Scaler:
    """A graph that doubles `x` and scales it by a frozen number, which an update rewrites."""

    def __init__(self, waits=True, resets=True):
        self.x = torch.ones(2, device="npu")
        self.doubled, self.scaled = torch.empty(2, 2, device="npu")
        self.side = torch.npu.Stream()
        self.event = torch.npu.ExternalEvent()
        self.graph = torch.npu.NPUGraph()
        with torch.npu.graph(self.graph, stream=torch.npu.Stream()):
            stream = torch.npu.current_stream()
            torch.add(self.x, self.x, out=self.doubled)
            if waits:
                self.event.wait(stream)
            if resets:
                self.event.reset(stream)
            torch.npu.graph_task_group_begin(stream)
            self.scale(1)
            self.handle = torch.npu.graph_task_group_end(stream)

    def scale(self, factor):
        torch.mul(self.doubled, factor, out=self.scaled)

    def order(self):
        self.side.wait_stream(torch.npu.current_stream())

    def rewrite(self, launch):
        with torch.npu.stream(self.side):
            torch.npu.graph_task_update_begin(self.side, self.handle)
            launch()
            torch.npu.graph_task_update_end(self.side)

    def update(self, factor):
        self.rewrite(lambda: self.scale(factor))
        self.event.record(self.side)


def test_update_then_replay(counted):
    scaler = Scaler()
    for factor in (3, 5):
        scaler.order()
        before = scaler.scaled.clone()
        with counted() as counts:
            scaler.update(factor)
        assert counts == {"graph_updates": 1, "event_records": 1}
        torch.testing.assert_close(scaler.scaled, before, equal_nan=True)
        scaler.graph.replay()
        assert scaler.scaled.tolist() == [2 * factor] * 2


def test_a_replay_stalls_until_its_record_and_later_work_keeps_its_place():
    scaler, results = Scaler(), []
    for factor in (3, 5):
        scaler.order()
        scaler.graph.replay()
        results.append((scaler.scaled + 1).to("cpu", non_blocking=True))
        scaler.x.add_(1)
        done = torch.npu.current_stream().record_event()
        assert not done.query()
        assert not torch.npu.current_stream().query()
        assert results[-1].isnan().all()
        scaler.update(factor)
        done.synchronize()
    assert [result.tolist() for result in results] == [[7, 7], [21, 21]]


def test_an_error_in_a_resumed_replay_does_not_block_the_work_behind_it():
    x, index = torch.ones(2, device="npu"), torch.tensor([2]).npu()
    graph, event = torch.npu.NPUGraph(), torch.npu.ExternalEvent()
    with torch.npu.graph(graph):
        torch.npu.current_stream().wait_event(event)
        x[index]
    graph.replay()
    x.add_(1)
    with pytest.raises(IndexError, match="out of bounds"):
        event.record(torch.npu.Stream())
    assert x.tolist() == [2, 2]


def test_a_record_alone_replays_the_last_update():
    scaler = Scaler()
    scaler.update(3)
    scaler.graph.replay()
    scaler.x.fill_(2)
    scaler.order()
    scaler.event.record(scaler.side)
    scaler.graph.replay()
    assert scaler.scaled.tolist() == [12, 12]


@pytest.mark.parametrize(
    "wait",
    [
        lambda scaler: scaler.scaled.cpu(),
        lambda scaler: torch.npu.synchronize(),
        lambda scaler: torch.npu.current_stream().record_event().synchronize(),
    ],
)
def test_waiting_for_a_replay_with_no_record_raises(wait):
    scaler = Scaler()
    scaler.update(3)
    scaler.graph.replay()
    scaler.order()
    scaler.graph.replay()
    with pytest.raises(ContractError, match="would hang"):
        wait(scaler)
    scaler.update(4)
    assert scaler.scaled.tolist() == [8, 8]


def test_an_update_queued_behind_its_own_replay_is_a_deadlock():
    scaler = Scaler()
    scaler.graph.replay()
    scaler.order()
    scaler.update(3)
    with pytest.raises(ContractError, match="would hang"):
        scaler.side.synchronize()
    scaler.event.record(torch.npu.Stream())
    assert scaler.scaled.tolist() == [2, 2]


@pytest.mark.parametrize("replay_first", [False, True])
def test_an_update_must_not_overtake_the_previous_replay(replay_first):
    scaler = Scaler()
    scaler.update(3)
    scaler.graph.replay()
    after_first_replay = torch.npu.current_stream().record_event()
    if replay_first:
        scaler.graph.replay()
    with pytest.raises(ContractError, match="update must not overtake"):
        scaler.update(4)
    scaler.side.wait_event(after_first_replay)
    scaler.update(4)
    assert scaler.scaled.tolist() == ([8, 8] if replay_first else [6, 6])


def test_a_record_must_not_overtake_the_previous_replay():
    scaler = Scaler()
    scaler.update(3)
    scaler.graph.replay()
    with pytest.raises(ContractError, match="record must not overtake"):
        scaler.event.record(scaler.side)


def test_a_host_wait_orders_an_update_too():
    scaler = Scaler()
    for factor in (3, 4):
        scaler.update(factor)
        scaler.graph.replay()
        assert scaler.scaled.tolist() == [2 * factor] * 2


def test_a_replay_must_wait_for_its_update():
    scaler = Scaler(waits=False, resets=False)
    scaler.update(3)
    with pytest.raises(ContractError, match="must wait for the update"):
        scaler.graph.replay()


def test_without_a_reset_the_next_replay_runs_ahead_of_its_update():
    scaler = Scaler(resets=False)
    scaler.update(3)
    scaler.graph.replay()
    scaler.order()
    scaler.graph.replay()
    with pytest.raises(ContractError, match="must not overtake"):
        scaler.update(4)


@pytest.mark.parametrize(
    "launch",
    [
        lambda scaler: None,
        lambda scaler: [scaler.scale(2), scaler.scale(2)],
        lambda scaler: torch.add(scaler.doubled, 2, out=scaler.scaled),
    ],
)
def test_an_update_keeps_the_number_and_kind_of_tasks(launch):
    scaler = Scaler()
    with pytest.raises(ContractError, match=r"operators that were captured: \[aten::mul.out\]"):
        scaler.rewrite(lambda: launch(scaler))


@pytest.mark.parametrize(
    ("inside", "rule"),
    [
        (lambda stream, handle: torch.npu.graph_task_group_begin(stream), "do not nest"),
        (lambda stream, handle: torch.npu.ExternalEvent().wait(stream), "only operator launches"),
        (lambda stream, handle: torch.npu.Event().record(stream), "only operator launches"),
        (torch.npu.graph_task_update_begin, "not capturing"),
        (lambda stream, handle: None, "must end before"),
    ],
)
def test_misuse_inside_a_task_group_fails(inside, rule):
    handle, stream = Scaler().handle, torch.npu.Stream()

    def capture():
        with torch.npu.graph(torch.npu.NPUGraph(), stream=stream):
            torch.npu.graph_task_group_begin(stream)
            inside(stream, handle)

    with pytest.raises(ContractError, match=rule):
        capture()


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (torch.npu.graph_task_group_begin, "stream that is capturing"),
        (torch.npu.graph_task_group_end, "needs a graph_task_group_begin"),
        (torch.npu.graph_task_update_end, "needs a graph_task_update_begin"),
    ],
)
def test_task_group_calls_out_of_place_fail(call, rule):
    with pytest.raises(ContractError, match=rule):
        call(torch.npu.Stream())


def test_an_update_gives_attention_its_new_lengths():
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, n, 1, 128).bfloat16().npu() for n in (1, 32, 32))
    attention = torch_npu.npu_fused_infer_attention_score_v2
    options = {"num_query_heads": 1, "input_layout": "BSND", "softmax_scale": 0.1}
    out = [torch.empty_like(query), torch.empty(1, device="npu")]
    main, side = torch.npu.Stream(), torch.npu.Stream()
    graph, event = torch.npu.NPUGraph(), torch.npu.ExternalEvent()
    with torch.npu.graph(graph, stream=main):
        event.wait(main)
        event.reset(main)
        torch.npu.graph_task_group_begin(main)
        attention.out(query, key, value, actual_seq_kvlen=[32], out=out, **options)
        handle = torch.npu.graph_task_group_end(main)
    graph.replay()
    with torch.npu.stream(side):
        torch.npu.graph_task_update_begin(side, handle)
        attention.out(query, key, value, actual_seq_kvlen=[5], out=out, **options)
        torch.npu.graph_task_update_end(side)
        event.record(side)
    assert torch.equal(out[0], attention(query, key, value, actual_seq_kvlen=[5], **options)[0])
