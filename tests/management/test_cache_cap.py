"""On a 64 GiB device, the demo's three layers have room for more than attention can address."""

from tests.harness.server import mtp
from tests.preflight.command import preflight

MOST_BLOCKS = (2**31 - 1) // (128 * 512)
SMALL = "--max-num-seqs", "1", "--max-model-len", "256", "--enforce-eager", *mtp(1)


def test_the_cache_is_capped(demo_model):
    report = preflight(demo_model, "A2", *SMALL)
    assert report["problems"] == []
    assert report["memory"]["cache_blocks"] == MOST_BLOCKS


def test_more_blocks_by_hand_are_refused(demo_model):
    report = preflight(demo_model, "A2", *SMALL, "--num-gpu-blocks-override", str(MOST_BLOCKS + 1))
    (problem,) = report["problems"]
    assert f"Lower --num-gpu-blocks-override to {MOST_BLOCKS}" in problem["message"]
