"""The soak with a production deployment's features all on at once. Only `make soak` runs it."""

import json

import pytest

from tests.demo_checkpoint import derived
from tests.harness.layouts import DP2, EP, INT8_INDEXER, INT8_LATENT
from tests.harness.server import LATE, mtp
from tests.load.test_soak import CROWDED, soak
from tests.matrix.trial import judge_of
from tests.transfer.pair import Routed, Side, together

MODEL = "deepseek-v3.2", "W8A8"
INT8_CACHES = *INT8_LATENT, *INT8_INDEXER
BALANCE = {"num_redundant_experts": 4, "window_size": 16, "step_interval": 64}
SHARDED_HEAD = {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}}
DECODE = (
    *(*DP2, *EP, "--enable-eplb", "--eplb-config", json.dumps(BALANCE)),
    *("--enable-dbo", "--dbo-decode-token-threshold", 2),
    *("--additional-config", json.dumps(SHARDED_HEAD)),
)


@pytest.mark.ranks
def test_every_production_feature_at_once():
    model, late, roomy = derived(*MODEL), {LATE: "1"}, ("--num-gpu-blocks-override", 1024)
    prefill = Side(model, "producer", *mtp(1), *CROWDED, *roomy, *INT8_CACHES, env=late)
    decode = Side(model, "consumer", *mtp(3), *CROWDED, *INT8_CACHES, *DECODE, env=late)
    with together(prefill, decode), Routed(prefill, decode) as front:
        soak(front, [prefill, decode], judge_of(*MODEL), ranks=2)
        assert decode.metric("ascend_experts_moved") > 0
        assert any("halves" in graph["name"] for graph in decode.rpc("captured_graphs")[0])
