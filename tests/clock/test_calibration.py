"""From `doctor --time` to the prices that preflight uses."""

import json

import pytest

from tests.harness.program import run_module
from vllm_ascend_mtp.simulator.clock.table import cost_table
from vllm_ascend_mtp.simulator.shapes import keep_shapes_only
from vllm_ascend_mtp.tools.timing.calibration import calibrated, kernels_of
from vllm_ascend_mtp.tools.timing.samples import SAMPLES
from vllm_ascend_mtp.tools.timing.times import Times, read_times

pytestmark = pytest.mark.simulated

FROM_AN_NPU = {"version": 1, "device": "Ascend910B2", "simulated": False}


@pytest.mark.slow
def test_the_doctor_times_every_class_and_the_simulators_times_are_refused(tmp_path):
    file = tmp_path / "times.json"
    run = run_module("vllm_ascend_mtp.cli", "doctor", "--time", file, cold=True)
    assert run.returncode == 0, run.stdout
    with pytest.raises(ValueError, match="timed on the simulator"):
        read_times(file)
    file.write_text(json.dumps(json.loads(file.read_text()) | FROM_AN_NPU))
    times = read_times(file)
    assert list(times.kernels) == list(SAMPLES)
    assert list(times.overheads) == ["launch", "replay", "update"]


@pytest.mark.slow
def test_the_clock_then_gives_each_call_its_measured_time():
    run = run_module("tests.clock.test_calibration")
    assert run.returncode == 0, run.stderr


def check_against_a_made_up_npu():
    """It takes 4 us more to start each kernel, and then 1.5 times as long."""
    keep_shapes_only(64 << 30)
    table, gap = cost_table("A2"), cost_table("A2").overheads["gap"].value

    def time(prices, name, size):
        return sum(kernel.microseconds + gap for kernel in kernels_of(prices, name, size))

    measured = {
        name: {size: 1.5 * time(table, name, size) + 4 for size in sample.sizes}
        for name, sample in SAMPLES.items()
    }
    corrected = calibrated(table, Times(**FROM_AN_NPU, kernels=measured))
    assert corrected.entries["pad"] == table.entries["pad"]
    assert all(corrected.entries[name].measured for name in SAMPLES)
    misses = {
        (name, size): time(corrected, name, size) / wanted
        for name in measured
        for size, wanted in measured[name].items()
        if time(corrected, name, size) != pytest.approx(wanted)
    }
    assert misses == {}, misses


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version: Input should be 1"),
        ({"kernels": {"rope": {"16": -1, "2048": 9}}}, r"kernels\.rope\.16: .*greater than 0"),
        ({"kernels": {"rope": {"16": 9}}}, r"does not time 'rope' at sizes \[16\]"),
        ({"overheads": {"lunch": 9}}, "no overhead 'lunch'"),
        ({"device": "Ascend910_9391"}, "Ascend910_9391, and --chip is A2"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_its_cause(tmp_path, change, cause):
    (file := tmp_path / "times.json").write_text(json.dumps(FROM_AN_NPU | change), "utf-16")
    with pytest.raises(ValueError, match=cause):
        calibrated(cost_table("A2"), read_times(file))


if __name__ == "__main__":
    check_against_a_made_up_npu()
