"""Operators' command lines start as typed, with a smaller model and fewer ranks."""

import shlex

import pytest

from tests.demo_checkpoint import derived
from tests.harness.server import FORKED_ENGINE, Server, free_port
from tests.harness.trial import check_decoding_stays_in_graphs, mixed_jobs, run_trial
from tests.matrix.trial import judge_of
from tests.migration.commands import ENVIRONMENT, decode_server, one_node, prefill_server
from tests.transfer.pair import RECOMPUTE, Routed, together

pytestmark = [pytest.mark.slow, pytest.mark.ranks]

MODEL = "deepseek-v3", "W8A8"


def start(command, **env):
    longer = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}  # Than the demo model's.
    room = {"VLLM_ASCEND_MTP_SIM_MEMORY_MB": "4096"}  # For their HCCL_BUFFSIZE.
    return Server(derived(*MODEL), *shlex.split(command), env=ENVIRONMENT | longer | room | env)


def test_one_node():
    with start(one_node(dp=2, tp=1)) as server:
        run_trial(server, judge_of(*MODEL), 3, mixed_jobs(3, ordinary=0)).check()
        assert server.metric("ascend_graph_replays_total") > 0
        assert server.metric("ascend_eager_decode_steps_total") == 0
        assert server.log.count("Ignoring VLLM_ASCEND_ENABLE_NZ in the environment") == 1


def test_a_prefill_and_a_decode_server():
    sizes = {"prefill": (1, 1), "decode": (2, 1)}
    prefill, decode = (
        start(side(free_port(), **sizes), **FORKED_ENGINE)
        for side in (prefill_server, decode_server)
    )
    with together(prefill, decode), Routed(prefill, decode) as front:
        run_trial(front, judge_of(*MODEL), 1, mixed_jobs(1, ordinary=0)).check()
        check_decoding_stays_in_graphs(decode, ranks=2)
        assert RECOMPUTE not in decode.log
        assert decode.log.count("Ignoring recompute_scheduler_enable") == 1
        assert "Ignoring finegrained_tp_config" not in decode.log
