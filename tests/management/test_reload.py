"""New weights of every quantized type, for experts that have moved since start-up."""

import json

import pytest

from tests.demo_checkpoint import derived
from tests.harness.layouts import DP2, EP
from tests.harness.server import Server, mtp
from tests.harness.trial import run_trial
from tests.management.calls import DRAFTS, JOBS, ONE_GRAPH, SMALL, call, refused, reload
from tests.quantization.test_serving import EVERY_TYPE
from vllm_ascend_mtp.reference.judge import Judge
from vllm_ascend_mtp.reference.quantize import dequantize, quantize

pytestmark = [pytest.mark.slow, pytest.mark.ranks]


def test_quantized_weights_under_dp_and_a_live_placement(tmp_path):
    floats, model = derived("deepseek-v3-skewed"), tmp_path / "model"
    quantize(floats, model, types=EVERY_TYPE, rotate=True, shards=3)
    dequantize(model, tmp_path / "dequantized")
    balance = json.dumps({"num_redundant_experts": 2, "window_size": 64, "step_interval": 10_000})
    flags = (
        *(*mtp(DRAFTS), *SMALL, *ONE_GRAPH, *DP2, *EP, "--load-format", "dummy"),
        *("--num-gpu-blocks-override", 16, "--enable-eplb", "--eplb-config", balance),
        *("--worker-extension-cls", "tests.balance.windows.BalanceWindows"),
    )
    with Server(model, *flags) as server:
        built = server.ask_every_rank("builds")
        server.rpc("keep_shuffling", "10000")
        server.generate(JOBS[0][0], 8)
        assert server.metric("ascend_experts_moved") > 0

        refused(call(server, "reload_weights"), "--data-parallel-size", "/pause")
        assert server.post("/pause").ok
        refused(reload(server, floats), "not quantized as")
        assert (reply := reload(server, model)).ok, reply.text
        assert server.post("/resume").ok
        run_trial(server, Judge(tmp_path / "dequantized"), DRAFTS, JOBS).check()
        assert server.ask_every_rank("builds") == built
