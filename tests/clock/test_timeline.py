"""Small programs on the simulated device, at round prices, against times worked out by hand."""

import json
import random
from dataclasses import replace

import pytest
import torch

from vllm_ascend_mtp import simulator
from vllm_ascend_mtp.simulator.clock.estimate import summarize
from vllm_ascend_mtp.simulator.clock.journal import recording
from vllm_ascend_mtp.simulator.clock.kernel import Kernel, Overheads
from vllm_ascend_mtp.simulator.clock.timeline import play, play_steadily
from vllm_ascend_mtp.simulator.clock.trace import write_trace

simulator.install()
pytestmark = pytest.mark.simulated
npu = torch.npu

FREE = Overheads(
    step=0, launch=0, event=0, replay=0, update=0, wait=0, graph_start=0, gap=0, overlap=1
)
KERNELS = {
    "aten::sin_": Kernel("sin_", "sin", 100, {"vector": 1}, error=0.1, measured=True),
    "aten::cos_": Kernel("cos_", "cos", 60, {"cube": 1}, error=0.5, measured=False),
    "aten::tan_": Kernel("tan_", "tan", 40, {"vector": 0.5}, error=0.1, measured=True),
}


def journal_of(program, **overheads):
    def prices(operator, *call):
        return [KERNELS[operator]] if operator in KERNELS else []

    prices.overheads = replace(FREE, **overheads)
    with recording(prices) as journal:
        journal.begin_step()
        program()
    return journal


def microseconds(program, **overheads):
    return play(journal_of(program, **overheads)).end


def captured(program):
    graph = npu.NPUGraph()
    with npu.graph(graph):
        program()
    return graph.replay


def beside(main, side):
    def program():
        first, second = npu.current_stream(), npu.Stream()
        second.wait_stream(first)
        with npu.stream(second):
            side()
        main()
        first.wait_stream(second)

    return program


@pytest.fixture
def x():
    return torch.zeros(4, device="npu")


@pytest.fixture
def y():
    return torch.zeros(4, device="npu")


def test_the_slower_of_host_and_device_sets_an_eager_time(x):
    def five():
        for _ in range(5):
            x.sin_()

    assert microseconds(five, launch=10) == 10 + 5 * 100
    assert microseconds(five, launch=300) == 5 * 300 + 100
    assert microseconds(five, launch=10, gap=2, step=7) == 7 + 10 + 5 * 102


def test_a_replay_pays_for_one_launch(x):
    replay = captured(lambda: x.sin_().sin_().sin_())
    assert microseconds(replay, launch=300, replay=20, graph_start=12) == 20 + 12 + 300


@pytest.mark.parametrize("wait", ["device", "stream", "event", "read"])
def test_a_wait_lets_the_device_run_dry(x, wait):
    def event():
        (reached := npu.Event()).record()
        reached.synchronize()

    waits = {
        "device": npu.synchronize,
        "stream": npu.current_stream().synchronize,
        "event": event,
        "read": x.cpu,
    }
    journal = journal_of(lambda: (x.sin_(), waits[wait](), x.sin_()), launch=10, wait=85)
    first, second = (span for span in play(journal).spans if isinstance(span.work, Kernel))
    launches = 2 if wait == "read" else 1
    assert second.start - first.end == 85 + 10 * launches


@pytest.mark.parametrize("run", [lambda program: program, captured], ids=["eager", "graph"])
def test_streams_share_what_they_both_use(x, y, run):
    def after_joining(side):
        return run(lambda: (x.sin_(), beside(x.sin_, side)(), x.sin_()))

    # The second sine runs for 60 beside the cosine, at four fifths of its pace, then for 40 alone.
    assert microseconds(after_joining(y.cos_), overlap=1.25) == pytest.approx(200 + 75 + 40)
    # With the tangent it asks for one and a half times the vector cores.
    assert microseconds(after_joining(y.tan_), overlap=1.25) == pytest.approx(200 + 60 + 60)
    assert microseconds(after_joining(y.sin_), overlap=1.25) == pytest.approx(400)
    assert microseconds(after_joining(lambda: y.cos_().cos_().cos_())) == pytest.approx(380)


def test_a_replay_waits_for_its_tasks_update(x):
    graph, gate, side = npu.NPUGraph(), npu.ExternalEvent(), npu.Stream()
    with npu.graph(graph):
        stream = npu.current_stream()
        x.sin_()
        gate.wait(stream)
        gate.reset(stream)
        npu.graph_task_group_begin(stream)
        x.cos_()
        handle = npu.graph_task_group_end(stream)

    def step():
        side.wait_stream(npu.current_stream())
        graph.replay()
        with npu.stream(side):
            npu.graph_task_update_begin(side, handle)
            x.cos_()
            npu.graph_task_update_end(side)
            gate.record(side)

    assert microseconds(step, update=30) == 100 + 60
    assert microseconds(step, update=180) == 180 + 60


def test_steps_in_flight_hide_the_host_unless_it_waits(x):
    replay = captured(x.sin_)

    def period(program, in_flight, step=50):
        timeline = play_steadily(journal_of(program, step=step, replay=5, wait=8), in_flight)
        return timeline.end - timeline.start

    assert period(replay, in_flight=2) == 100
    assert period(replay, in_flight=2, step=400) == 8 + 400 + 5
    assert period(replay, in_flight=1) == 8 + 50 + 5 + 100
    assert period(lambda: (replay(), npu.synchronize()), in_flight=2) >= 8 + 50 + 5 + 100


def test_the_estimate_accounts_for_all_of_the_time(x, y):
    estimate = summarize(
        play(journal_of(captured(beside(x.sin_, y.cos_)), replay=25, overlap=1.25))
    )
    assert (estimate.step_ms, estimate.device_ms, estimate.host_ms) == (0.14, 0.115, 0.025)
    assert (estimate.kernels, estimate.kernel_ms) == (2, 0.16)
    assert estimate.ms_by_operator == {"sin_": 0.0775, "cos_": 0.0375, "graph start": 0}
    assert estimate.unmeasured_share == pytest.approx((37.5 + 25) / 140)
    assert estimate.error == pytest.approx((7.75 + 18.75 + 12.5) / 140)


@pytest.mark.parametrize("seed", range(20))
def test_any_program_runs_each_kernel_once_and_never_gains_more_than_it_can(x, seed):
    rng, streams = random.Random(seed), [npu.Stream() for _ in range(3)]
    plan = [(rng.choice(streams), rng.choice([*KERNELS, *streams])) for _ in range(40)]

    def program():
        for stream, action in plan:
            with npu.stream(stream):
                getattr(x, action[6:])() if action in KERNELS else stream.wait_stream(action)

    kernels = [KERNELS[action] for _, action in plan if action in KERNELS]
    estimate = summarize(play(journal_of(program, overlap=1.1)))
    vector = sum(each.microseconds * each.demands.get("vector", 0) for each in kernels)
    assert estimate.kernels == len(kernels)
    assert (
        vector <= 1000 * estimate.step_ms + 1e-6 <= sum(each.microseconds for each in kernels) + 1
    )


def test_a_trace_says_that_it_is_simulated(x, y, tmp_path):
    timeline = play(journal_of(captured(beside(x.sin_, y.cos_)), replay=5))
    write_trace(tmp_path / "trace.json", {"a step": timeline})
    trace = json.loads((tmp_path / "trace.json").read_text())
    names = [event["args"]["name"] for event in trace["traceEvents"] if event["ph"] == "M"]
    slices = {event["name"]: event for event in trace["traceEvents"] if event["ph"] == "X"}
    assert trace["otherData"]["simulated"]
    assert names[0] == "SIMULATED (estimated times): a step"
    assert [(slices[name]["ts"], slices[name]["dur"]) for name in ("sin_", "cos_")] == [
        (5, 100),
        (5, 60),
    ]
    assert len({slices[name]["tid"] for name in ("replay", "sin_", "cos_")}) == 3
