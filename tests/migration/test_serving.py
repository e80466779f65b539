"""Operators' command lines start as typed, with a smaller model and fewer ranks."""

import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.demo_checkpoint import derived
from tests.harness.server import FORKED_ENGINE, Server, free_port
from tests.harness.trial import check_decoding_stays_in_graphs, mixed_jobs, run_trial
from tests.matrix.trial import judge_of
from tests.migration.commands import ENVIRONMENT, decode_server, one_node, prefill_server
from tests.transfer.pair import RECOMPUTE, Routed, together
from vllm_ascend_mtp.config.table import PREFILL_INTERVAL
from vllm_ascend_mtp.reference.language import prompt_ids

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
        assert server.log.count("Ignoring VLLM_ASCEND_ENABLE_FUSED_MC2 in the environment") == 1
        check_the_log(server.log)
        check_prefills_share_their_steps(server)


def check_the_log(log):
    (block,) = re.findall(r"This server runs:\n((?:.*\]   \w.*\n)+)", log)
    for row in (
        r"layout +DP 2, TP 1, EP\n",
        r"drafts +3 by mtp, in the graphs\n",
        r"prefills +in one step of 4",
        r"CPUs +\w",
        r"ignored +VLLM_ASCEND_ENABLE_FUSED_MC2 in the environment.*costs\n",
    ):
        assert re.search(row, block), block
    assert not re.search("custom fusions|metadata eagerly|by user settings|IR op priority", log)


def check_prefills_share_their_steps(server):
    """Short prompts keep coming to both ranks, while each decodes a long answer."""

    def ask(rank, max_tokens):
        server.choices(prompt_ids(20, rank), max_tokens, {"X-data-parallel-rank": str(rank)})

    def keep_asking(rank):
        while not any(answer.done() for answer in answers):
            ask(rank, 1)

    before = server.rpc("every_step_ledger")
    with ThreadPoolExecutor(10) as pool:
        answers = [pool.submit(ask, rank, 300) for rank in (0, 1)]
        list(pool.map(keep_asking, [0, 1] * 4))
    for old, new in zip(before, server.rpc("every_step_ledger"), strict=True):
        steps, decodes = (new[key] - old[key] for key in ("all_steps", "decode_steps"))
        print(f"{steps - decodes} of {steps} steps held a prompt")
        # Before the answers begin and after they end, no prompt has a reason to wait.
        assert 10 < steps - decodes <= steps / PREFILL_INTERVAL + 4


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
        assert "Ignoring recompute_scheduler_enable" not in decode.log
        assert "Ignoring finegrained_tp_config" not in decode.log
