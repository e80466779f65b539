"""A budget that holds one longest request, but not the graphs as well."""

from tests.harness.server import mtp
from tests.preflight.command import preflight

FLAGS = "--memory-gib", "4", "--max-num-seqs", "4", "--max-model-len", "256", *mtp(1)
NEEDED_BLOCKS = 3


def test_only_the_graphs_may_lie_beyond_the_budget(demo_model):
    memory = preflight(demo_model, "A2", *FLAGS)["memory"]

    def short_by(missing):
        cache = NEEDED_BLOCKS * memory["block_bytes"] - missing
        share = (memory["weight_bytes"] + memory["working_bytes"] + cache) / memory["device_bytes"]
        return preflight(demo_model, "A2", *FLAGS, "--gpu-memory-utilization", str(share))

    barely = short_by(memory["block_bytes"] // 2)
    assert (barely["problems"], barely["memory"]["cache_blocks"]) == ([], NEEDED_BLOCKS)
    (problem,) = short_by(memory["working_bytes"])["problems"]
    assert problem["kind"] == "memory"
