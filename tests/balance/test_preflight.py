"""Preflight with a saved load and a placement, on more ranks than DeepSeek-V3 has experts."""

import numpy as np
import pytest

from benchmarks.models import DEEPSEEK_V3
from tests.migration.commands import drafts, flag
from tests.preflight.command import examine
from vllm_ascend_mtp import cli
from vllm_ascend_mtp.balance.files import Load, write_load
from vllm_ascend_mtp.balance.placement import Layout

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

SHALLOW = DEEPSEEK_V3 | {"num_hidden_layers": 5}
EP288 = (
    "--enable-expert-parallel --data-parallel-size 288 --max-num-seqs 48 --max-model-len 1024 "
    f"--max-num-batched-tokens 256 --quantize W8A8 --enable-eplb {drafts(1)} "
    f"{flag('compilation', decode_cudagraph_capture_request_sizes=[48])}"
)


def saved_load(folder, layers):
    tokens = 1000 * np.random.default_rng(0).lognormal(sigma=0.5, size=(layers + 1, 256))
    write_load(folder / "load.json", Load(Layout(256, 256, 32, layers, 1), tokens.astype(int), 99))
    return folder / "load.json"


def test_a_step_is_estimated_with_a_placement_and_without_it(tmp_path):
    load, placement = saved_load(tmp_path, 2), tmp_path / "placement.json"
    assert cli.main(["balance", str(load), "--ranks", "288", "--output", str(placement)]) == 0
    report = examine(SHALLOW, "A3", f"{EP288} --expert-load {load} --placement {placement}")
    assert report["problems"] == []
    balance, expert_bytes = report["balance"], 2 * 2048 * 7168
    assert 1 < balance["skew"] < 2 < 3 < balance["unplaced_skew"]
    assert balance["move_ms"] > 0
    assert 2 * expert_bytes <= balance["move_bytes"] < 2.1 * expert_bytes
    for step in report["steps"]:
        assert step["estimate"]["step_ms"] <= step["estimate"]["unplaced_step_ms"]
    decode = report["steps"][0]
    assert decode["estimate"]["step_ms"] < 0.95 * decode["estimate"]["unplaced_step_ms"]
    counts = decode["counts"]
    assert (counts["graph_replays"], counts["host_waits"], counts["ai_cpu_kernels"]) == (2, 0, 0)


def test_another_models_load_is_refused(tmp_path):
    report = examine(SHALLOW, "A3", f"{EP288} --expert-load {saved_load(tmp_path, 3)}")
    (problem,) = report["problems"]
    assert "counts 3 layers of 256 experts, and the model has 2 of 256" in problem["message"]
