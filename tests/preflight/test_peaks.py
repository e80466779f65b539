"""A step's peak is held against what a die really has, less HCCL's buffers."""

from types import SimpleNamespace

import pytest

from vllm_ascend_mtp.simulator.hccl import buffers
from vllm_ascend_mtp.tools.preflight import examination
from vllm_ascend_mtp.tools.preflight.chips import CHIPS, GIB
from vllm_ascend_mtp.tools.preflight.report import Report

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize(
    ("chip", "peak_gib", "buffer_mb", "fits"),
    [
        ("A2", 60.95, 0, True),
        ("A2", 60.97, 0, False),
        ("A3", 61.26, 0, True),
        ("A3", 61.28, 0, False),
        ("A3", 61.26, 10, False),
    ],
)
def test_a_peak_must_fit_the_die(monkeypatch, request, chip, peak_gib, buffer_mb, fits):
    monkeypatch.setattr(examination, "keep_shapes_only", lambda _: [])
    others = buffers.held_bytes()
    request.addfinalizer(buffers.hold(buffer_mb))
    step = SimpleNamespace(kind="decode", batch=1, context=1, fits=True)
    step.peak_memory_bytes = peak_gib * GIB - others
    report = Report(chip)
    examination.Examination(report, CHIPS[chip])._keep(None, lambda _: (step, None), "decode")
    assert [problem.kind for problem in report.problems] == ([] if fits else ["memory"])
