"""Preflight of a prefill server in stages."""

import pytest

from benchmarks.models import GLM_52
from tests.preflight.command import examine

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

PREFILL_SERVER = (
    "--quantization ascend --enable-expert-parallel --tensor-parallel-size 8 --memory-gib 24 "
    "--max-model-len 32769 --max-num-seqs 2 --max-num-batched-tokens 4096 --enforce-eager "
    """--speculative-config '{"method":"mtp","num_speculative_tokens":1}' """
    """--kv-transfer-config '{"kv_connector":"MooncakeConnectorV1","kv_role":"kv_producer"}' """
)


def without_links(step):
    times = step["estimate"]["ms_by_operator"]
    return sum(ms for name, ms in times.items() if name not in ("transfer", "all_gather"))


def test_the_fullest_stage_gives_the_memory_and_the_chunks_overlap():
    model = GLM_52 | {"num_hidden_layers": 12}
    whole = examine(model, "A3", PREFILL_SERVER)
    report = examine(model, "A3", PREFILL_SERVER + "--pipeline-parallel-size 3")
    assert report["problems"] == whole["problems"] == []
    stages, (step,) = report["stages"], report["steps"]
    assert [(stage["first_layer"], stage["layers"]) for stage in stages] == [(0, 4), (4, 4), (8, 4)]

    memories = [stage["memory"] for stage in stages]
    assert memories[0]["cache_blocks"] > memories[2]["cache_blocks"]
    assert report["memory"] == memories[2]
    assert sum(memory["block_bytes"] for memory in memories) == whole["memory"]["block_bytes"]
    weights = sum(memory["weight_bytes"] for memory in memories)
    assert weights == pytest.approx(whole["memory"]["weight_bytes"], rel=0.05)

    work = sum(without_links(stage["prefill"]) for stage in stages)
    assert work == pytest.approx(without_links(whole["steps"][-1]), rel=0.03)
    assert all(stage["prefill"]["estimate"]["ms_by_operator"]["transfer"] for stage in stages)
    times = [stage["prefill"]["estimate"]["first_token_ms"] for stage in stages]
    # Eight chunks take ten turns of the slowest stage at most.
    assert max(times) < step["estimate"]["first_token_ms"] < 1.3 * max(times)
