"""The published models at their real sizes, on shapes alone."""

import pytest

from benchmarks.models import QWEN3_NEXT_80B_A3B, QWEN35_27B, QWEN35_35B_A3B, QWEN35_397B_A17B
from tests.migration.commands import drafts, flag, ranks
from tests.preflight.command import examine

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

EP = "--enable-expert-parallel"
LOAD = (
    "--max-num-seqs 32 --max-model-len 8192 --max-num-batched-tokens 4096 --batch 32 "
    f"--context 4000 --prefill 1x4096 {drafts(3)} "
    + flag("compilation", decode_cudagraph_capture_request_sizes=[32])
)
LAYOUTS = {
    "Qwen3.5-27B": (QWEN35_27B, f"{ranks(1, 2)} --quantize W8A8"),
    "Qwen3.5-35B-A3B": (QWEN35_35B_A3B, f"{ranks(1, 2)} {EP}"),
    "Qwen3.5-397B-A17B": (QWEN35_397B_A17B, f"{ranks(2, 8)} {EP} --quantize W8A8"),
    "Qwen3-Next-80B-A3B": (QWEN3_NEXT_80B_A3B, f"{ranks(1, 4)} {EP}"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_published_size_fits_and_decodes_in_two_replays(name):
    model, layout = LAYOUTS[name]
    report = examine(model, "A3", f"{layout} {LOAD}")
    decode, *_, prefill = report["steps"]
    print(name, decode["estimate"], prefill["estimate"], report["capacity"], report["memory"])
    assert report["problems"] == []
    assert decode["fits"]
    counts = decode["counts"]
    assert (counts["graph_replays"], counts["host_waits"], counts["ai_cpu_kernels"]) == (2, 0, 0)
    assert counts["launches"] <= 12
    assert prefill["counts"]["ai_cpu_kernels"] == 0
