"""The benchmark runs, and its counts meet the targets. Its times are never asserted."""

import json
import subprocess
import sys

import pytest

from tests.harness.server import ROOT

pytestmark = pytest.mark.simulated

DRAFTS, BATCH, CONTEXT, STEPS = 5, 8, 128, 16
PROMPT_ROWS = -(-256 // (1 + DRAFTS))


def test_a_steady_step_is_two_replays_and_a_few_launches(demo_model, tmp_path):
    options = "--modes", "acl", "exact", "baseline", "--drafts", DRAFTS, "--batches", 1, BATCH
    options += "--contexts", CONTEXT, "--steps", STEPS, "--shared-prompt", "--out", tmp_path
    command = [sys.executable, "-m", "benchmarks", *map(str, (demo_model, *options))]
    printed = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert "SIMULATED NPU" in printed
    assert "it is not vllm-ascend" in printed
    assert (tmp_path / "host-time.png").read_bytes().startswith(b"\x89PNG")

    results = json.loads((tmp_path / "steps.json").read_text())
    assert len(results) == 3 * 7
    for result in results:
        steps = result["steps"]
        if result["load"]["arrivals"]:
            assert 0 < sum(step["decode_steps"] for step in steps) < len(steps) == 4 * STEPS
            eager = {step["all_eager_steps"] for step in steps}
            assert eager == {result["mode"] == "baseline"}
            continue
        if result["mode"] == "exact":
            assert all(step["host_waits"] and not step["eager_decode_steps"] for step in steps)
            continue
        if result["mode"] == "baseline":
            assert all(step["host_waits"] and step["eager_decode_steps"] for step in steps)
            continue
        counts = {(s["graph_replays"], s["host_waits"], s["eager_decode_steps"]) for s in steps}
        assert counts == {(2, 0, 0)}
        if result["load"]["sampling"] != "grammar":
            assert max(step["launches"] for step in steps) <= 12
            assert sum(step["graph_updates"] > 0 for step in steps) <= len(steps) / 4
        longest = CONTEXT + 128 + (STEPS + 64) * (1 + DRAFTS)
        assert (
            0
            < result["mask_bytes"]
            <= (BATCH + PROMPT_ROWS) * (1 + DRAFTS) * -(-longest // 128) * 128
        )
