"""Servers that go away or do not match. Each request ends, no text is wrong and no block leaks."""

import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from safetensors.torch import load_file, save_file

from tests.attention.test_int8_caches import KEYS
from tests.demo_checkpoint import derived
from tests.harness.server import mtp
from tests.transfer.mix import Mix
from tests.transfer.pair import (
    RECOMPUTE,
    STALLED,
    Routed,
    Side,
    ask,
    check_caches_are_equal,
    check_error,
    check_no_block_is_held,
    check_text,
    eventually,
    prefill,
    together,
)
from tests.transfer.vllm_router import VllmRouter
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.ranks


LEASE = {"kv_lease_duration": 8}


@pytest.fixture(scope="module")
def failing(demo_model):
    """A D that fails a request whose pull fails, as is the default."""
    with Side(demo_model, "consumer", *mtp(3), extra={"prefill_hosts": ["127.0.0.1"]}) as running:
        yield running


@pytest.fixture(scope="module")
def fleet(demo_model):
    """Two P and another D. The tests that come first leave them alive for those that kill them."""
    with together(
        Side(demo_model, "producer", *mtp(1), engine_id="0", extra=LEASE),
        Side(demo_model, "producer", *mtp(1), engine_id="1"),
        Side(demo_model, "consumer", *mtp(3), extra=LEASE, kv_load_failure_policy="recompute"),
    ) as servers:
        yield servers


def kill(server):
    os.killpg(server.process.pid, signal.SIGKILL)
    server.process.wait()


def test_vllm_router_serves_from_two_p_and_two_d(fleet, failing, judge):
    prefills, decodes = fleet[:2], (fleet[2], failing)
    jobs = [(prompt_ids(40 + 45 * each, seed=520 + each), 30) for each in range(8)]
    with VllmRouter(prefills, decodes) as router:
        assert judge.verdict(router.generate_all(jobs)).within_margin >= 0.995
        assert ask(router, jobs[0][0], min_tokens=99).status_code >= 400
        assert ask(router, jobs[1][0], temperature=-1).status_code >= 400
        check_no_block_is_held(*prefills, *decodes)
    assert all(server.metric("mooncake_bytes_transferred_sum") for server in prefills)
    assert not any(server.metric("mooncake_num_kv_expired_reqs_total") for server in prefills)
    assert all(server.metric("external_prefix_cache_hits_total") for server in decodes)
    assert RECOMPUTE not in decodes[0].log + decodes[1].log


def test_pulls_that_wait_for_p_delay_no_other_and_end_with_their_clients(fleet, failing):
    mix, failures = Mix(fleet[1], failing), failing.metric("mooncake_num_failed_recvs_total")
    with ExitStack() as clients:
        for each in range(24):  # In a step each, and more than vLLM has tasks for.
            held = failing.metric("kv_cache_usage_perc")
            clients.enter_context(mix.stream(prompt_ids(20, seed=540 + each), mix.for_d()))
            eventually(lambda held=held: failing.metric("kv_cache_usage_perc") > held)
        mix.in_turn(random.Random(0))
    check_no_block_is_held(fleet[1], failing)
    assert failing.metric("mooncake_num_failed_recvs_total") == failures


def test_a_mix_of_faults_and_a_restart_fail_no_good_request(demo_model, fleet, failing, judge):
    def run(mix, seed):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda job: job[0](job[1]), mix.jobs(seed, rounds=2)))
        check_no_block_is_held(mix.prefill, failing)

    mix = Mix(fleet[1], failing)
    run(mix, seed=1)
    with ThreadPoolExecutor(8) as pool:
        cut_short = [pool.submit(*job) for job in mix.jobs(seed=2, rounds=1)]
        cut_short[5].result()
        kill(mix.prefill)
    check_no_block_is_held(failing)
    with Side(demo_model, "producer", *mtp(1), engine_id="1", kv_port=fleet[1].kv_port) as again:
        mix.prefill = again
        run(mix, seed=3)
    assert judge.verdict(mix.samples).within_margin >= 0.995


def test_p_or_d_may_die_and_p_may_come_back(demo_model, fleet, failing, judge):
    def start_p(**transfer):
        return Side(demo_model, "producer", *mtp(1), engine_id="0", extra=LEASE, **transfer)

    first, _, recomputing = fleet
    prompts = [prompt_ids(300, seed=500 + each) for each in range(8)]
    with ThreadPoolExecutor() as pool:
        # D never collects.
        params = prefill(first, prompts[0])
        eventually(lambda: first.metric("mooncake_num_kv_expired_reqs_total") == 1)
        check_no_block_is_held(first)
        check_error(ask(failing, prompts[0], kv_transfer_params=params), 503, "held for too long")

        # P dies during two pulls, and before a third.
        first.rpc("stall_writes")
        during = [
            pool.submit(ask, decode, prompt, kv_transfer_params=prefill(first, prompt))
            for decode, prompt in ((failing, prompts[1]), (recomputing, prompts[2]))
        ]
        eventually(lambda: first.log.count(STALLED) == 2)
        (deadlines,) = first.rpc("deadlines")
        eventually(lambda: max(first.rpc("deadlines")[0]) > max(deadlines))  # D renews its lease.
        params = prefill(first, prompts[3])
        kill(first)
        check_error(during[0].result(), 503, "lost connection to prefill worker")
        check_text(judge, prompts[2], during[1].result())
        assert recomputing.log.count(RECOMPUTE) == 1
        check_error(ask(failing, prompts[3], kv_transfer_params=params), 503, "prefill")
        with Routed(first, failing) as front:
            check_error(ask(front, prompts[3]), 502, "The prefill server failed")
        check_no_block_is_held(failing, recomputing)

        with start_p(kv_port=first.kv_port) as second:
            check_error(ask(failing, prompts[3], kv_transfer_params=params), 503, "restart")
            with Routed(second, failing) as front:
                # The half-written blocks of this prompt must not have entered the prefix cache.
                check_caches_are_equal(front, prompt=prompts[1])
                check_text(judge, prompts[1], ask(front, prompts[1]))

            # D dies during a pull, and is gone for the next request.
            with Routed(second, recomputing) as front:
                check_text(judge, prompts[4], ask(front, prompts[4]))
                second.rpc("stall_writes")
                reply = pool.submit(ask, front, prompts[5])
                eventually(lambda: STALLED in second.log)
                kill(recomputing)
                second.rpc("resume_writes")
                check_error(reply.result(), 502, "The decode server failed")
                check_error(ask(front, prompts[6]), 502, "The decode server failed")
                check_no_block_is_held(second)
            assert second.metric("mooncake_num_kv_expired_reqs_total") == 0
            with Routed(second, failing) as front:
                check_text(judge, prompts[7], ask(front, prompts[7]))


def check_refused(model, flags, decode, message):
    with Side(model, "producer", *flags) as other, Routed(other, decode) as front:
        check_error(ask(front, prompt_ids(200, seed=600)), 503, message)
        check_no_block_is_held(other, decode)
        assert other.metric("mooncake_bytes_transferred_sum") == 0


def test_other_weights_are_refused_at_the_handshake(demo_model, failing, tmp_path):
    tuned = shutil.copytree(demo_model, tmp_path / "tuned")
    weights = {name: each.clone() for name, each in load_file(tuned / "model.safetensors").items()}
    weights["model.layers.1.self_attn.o_proj.weight"] *= 1.1
    (tuned / "model.safetensors").unlink()
    save_file(weights, tuned / "model.safetensors")
    check_refused(tuned, mtp(1), failing, "the model is DeepseekV3ForCausalLM")


def test_another_dtype_is_refused_at_the_handshake(gqa_model, failing):
    check_refused(gqa_model, (), failing, "dtype is float16 on the prefill server and bfloat16")


def test_another_block_size_is_refused_at_the_handshake(demo_model, failing):
    check_refused(demo_model, (*mtp(1), "--block-size", 64), failing, "the block size is 64")


def test_a_p_without_the_mtp_layer_is_refused_at_the_handshake(demo_model, failing):
    check_refused(demo_model, (), failing, "needs --speculative-config too")


def test_int8_caches_move_between_like_servers_and_are_refused_by_others(failing):
    model, flags = derived("glm-5.2"), (*mtp(3), *KEYS)
    first, second = Side(model, "producer", *flags), Side(model, "consumer", *flags)
    with together(first, second):
        with Routed(first, second) as front:
            # Three layers of latents, and two indexers with keys and scales.
            check_caches_are_equal(front, layers=7)
        assert RECOMPUTE not in second.log
        with Routed(first, failing) as front:
            reply = ask(front, prompt_ids(200, seed=600))
            check_error(reply, 503, "bfloat16 with int8 latent and indexer caches")
        check_no_block_is_held(first, second, failing)
