import threading

import pytest
import torch

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.rules import ContractError


def capture(work, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        result = work()
    return graph, result


@pytest.fixture
def x():
    return torch.ones(2, device="npu")


def test_capture_records_without_executing(x):
    graph, y = capture(lambda: x.add_(1) * 2)
    assert x.tolist() == [1, 1]
    assert y.isnan().all()
    graph.replay()
    graph.replay()
    assert (x.tolist(), y.tolist()) == ([3, 3], [6, 6])


def test_a_graph_freezes_addresses_scalars_and_lists(x):
    scale, shifts, first = torch.tensor(2.0), [1], x[:]
    graph, y = capture(lambda: (x * scale).roll(shifts))
    scale.fill_(5)
    shifts[0] = 0
    x.data = torch.zeros(2, device="npu")
    first[0] = 4
    graph.replay()
    assert y.tolist() == [2, 8]


def test_replaying_over_a_freed_tensor_fails():
    inputs = [torch.ones(2, device="npu")]
    graph, _ = capture(lambda: inputs[0] + 1)
    inputs.clear()
    with pytest.raises(ContractError, match=r"aten::add.*has been freed"):
        graph.replay()


def test_memory_allocated_in_a_capture_is_fresh_on_each_replay():
    graph, y = capture(lambda: torch.empty(2, device="npu"))
    y.zero_()
    graph.replay()
    assert y.isnan().all()


def test_a_replay_checks_its_indices(x):
    index = torch.zeros(1, dtype=torch.long, device="npu")
    graph, _ = capture(lambda: x[index])
    index.fill_(2)
    with pytest.raises(IndexError, match="out of bounds"):
        graph.replay()
    assert x.tolist() == [1, 1]


def test_pinned_copies_are_captured():
    source, target = (torch.zeros(2, pin_memory=True) for _ in range(2))
    graph, _ = capture(lambda: target.copy_(source.npu(non_blocking=True) + 1, non_blocking=True))
    source.fill_(4)
    assert target.tolist() == [0, 0]
    graph.replay()
    assert target.tolist() == [5, 5]


def test_each_replay_draws_what_eager_calls_would():
    def draw():
        return torch.multinomial(torch.empty(50, device="npu").exponential_(), 5)

    torch.npu.manual_seed(3)
    expected = [draw().tolist() for _ in range(2)]
    torch.npu.manual_seed(3)
    graph, drawn = capture(draw)
    for values in expected:
        graph.replay()
        assert drawn.tolist() == values


def test_a_graph_refuses_a_private_generator(x):
    generator = torch.Generator("npu")
    with pytest.raises(ContractError, match="default generator"):
        capture(lambda: x.uniform_(generator=generator))


@pytest.mark.parametrize(
    ("work", "rule"),
    [
        (lambda event: torch.Generator("npu"), "creating a generator"),
        (lambda event: torch.npu.manual_seed(1), "reseeding a generator"),
        (lambda event: event.query(), "querying an event"),
        (lambda event: torch.npu.current_stream().query(), "querying a stream"),
        (lambda event: event.wait(), "only with an ExternalEvent"),
        (lambda event: torch.npu.NPUGraph().capture_begin(), "one capture"),
    ],
)
def test_illegal_calls_fail_during_a_capture(work, rule):
    event = torch.npu.Event()
    event.record()
    with pytest.raises(ContractError, match=rule):
        capture(lambda: work(event))
    assert not torch.npu.is_current_stream_capturing()


@pytest.mark.parametrize(("mode", "failures"), [("global", 1), ("thread_local", 0)])
def test_the_capture_mode_says_whether_other_threads_may_wait(mode, failures):
    event, errors = torch.npu.current_stream().record_event(), []

    def collect():
        try:
            event.synchronize()
        except ContractError as error:
            errors.append(error)

    with torch.npu.graph(torch.npu.NPUGraph(), capture_error_mode=mode):
        assert torch.npu.is_current_stream_capturing()
        collector = threading.Thread(target=collect)
        collector.start()
        collector.join()
    assert len(errors) == failures


@pytest.mark.parametrize(
    ("name", "value"),
    [("TASK_QUEUE_ENABLE", "2"), ("PYTORCH_NPU_ALLOC_CONF", "pin_memory_expandable_segments:True")],
)
def test_some_environments_cannot_capture(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ContractError, match=name):
        capture(list)


def test_the_default_stream_cannot_capture():
    with pytest.raises(ContractError, match="default stream"):
        capture(list, stream=torch.npu.default_stream())


def test_a_capture_ends_on_its_own_stream():
    graph = torch.npu.NPUGraph()
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin()
    with pytest.raises(ContractError, match="stream that it began on"):
        graph.capture_end()


def test_a_graph_object_is_captured_once():
    graph, _ = capture(list)
    with pytest.raises(ContractError, match="captured once"), torch.npu.graph(graph):
        pass


def test_only_a_captured_graph_replays():
    graph, _ = capture(list)
    with pytest.raises(ContractError, match="replaying a graph"):
        capture(graph.replay)
    graph.reset()
    with pytest.raises(ContractError, match="needs a successful capture"):
        graph.replay()


def capture_on_two_streams(x, fork, join):
    main, side = torch.npu.Stream(), torch.npu.Stream()

    def work():
        if fork:
            side.wait_stream(main)
        with torch.npu.stream(side):
            y = x + 1
        if join:
            main.wait_stream(side)
        return y * 2

    return capture(work, stream=main)


def test_a_forked_stream_is_captured(x):
    graph, y = capture_on_two_streams(x, fork=True, join=True)
    graph.replay()
    assert y.tolist() == [4, 4]


def test_a_forked_stream_must_be_joined(x):
    with pytest.raises(ContractError, match="must be joined"):
        capture_on_two_streams(x, fork=True, join=False)


def test_work_on_a_stream_outside_the_capture_fails(x):
    with pytest.raises(ContractError, match="left out of the graph"):
        capture_on_two_streams(x, fork=False, join=False)


def test_a_captured_event_means_nothing_afterwards():
    _, event = capture(lambda: torch.npu.current_stream().record_event())
    with pytest.raises(ContractError, match="outside that capture"):
        event.synchronize()


def test_graphs_use_up_the_stream_budget_until_they_are_freed():
    graphs = []
    with pytest.raises(ContractError, match="207008"):
        graphs.extend(capture(list)[0] for _ in range(runtime.settings().streams + 1))
    graphs.pop().reset()
    graphs.append(capture(list)[0])
    graphs.clear()


def test_nothing_is_captured_once_serving_has_begun(begin_serving, x):
    graph, y = capture(lambda: x + 1)
    begin_serving()
    with pytest.raises(ContractError, match="once serving has begun"):
        capture(list)
    graph.replay()
    assert y.tolist() == [2, 2]


def test_streams_cycle_through_a_pool_and_nest():
    streams = [torch.npu.Stream() for _ in range(33)]
    assert len(set(streams)) == 32
    with torch.npu.stream(streams[0]), torch.npu.stream(None):
        with torch.npu.stream(torch.npu.Stream(1)):
            assert torch.npu.current_device() == 1
        assert torch.npu.current_stream() == torch.accelerator.current_stream() == streams[0]
    assert torch.npu.current_stream() == torch.npu.default_stream()
    assert torch.npu.current_stream(1) == torch.npu.default_stream(1)


def test_events_measure_time_in_order():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    end.record()
    assert start.elapsed_time(end) == -end.elapsed_time(start) >= 0
