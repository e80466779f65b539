"""Ten times the usual prompt, batch and queue, in counts of work and bytes."""

import resource

import pytest

from tests.harness.server import Server, mtp
from tests.transfer.pair import ask, check_error, check_no_block_is_held
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.simulated

GIGABYTE = 1 << 30


@pytest.fixture(scope="module")
def server(demo_model):
    flags = "--max-num-seqs", 60, "--max-num-batched-tokens", 128
    flags += ("--enforce-eager",)  # A graph's memory is set aside, and would not show.
    flags += "--num-gpu-blocks-override", 200
    with Server(demo_model, *mtp(1), *flags, fault="attention_needs_no_workspace") as running:
        yield running


def cost(server, prompts, max_tokens):
    server.rpc("memory")
    server.rpc("watch_operators")
    outputs = server.choices(prompts, max_tokens)
    assert [len(choice["token_ids"]) for choice in outputs] == [max_tokens] * len(prompts)
    return server.rpc("watched_operators")[0], server.rpc("memory")[0]["passing"]


def test_a_prompt_ten_times_as_long_needs_no_more_workspace(server):
    usual, workspace = cost(server, [prompt_ids(400, seed=1)], 1)
    tenfold, larger_workspace = cost(server, [prompt_ids(4000, seed=2)], 1)
    assert larger_workspace <= 1.25 * workspace
    assert tenfold["npu::npu_grouped_matmul"] <= 11 * usual["npu::npu_grouped_matmul"]


@pytest.mark.parametrize("usual", [6, 60], ids=["batch", "queue"])
def test_ten_times_the_requests_take_at_most_ten_times_the_work(server, usual):
    def of(requests):
        operators, memory = cost(server, [prompt_ids(5, seed) for seed in range(requests)], 6)
        return sum(operators.values()), memory

    (operators, memory), (more_operators, more_memory) = of(usual), of(10 * usual)
    assert more_operators <= 11 * operators
    assert more_memory <= (11 if usual == 6 else 2) * memory
    check_no_block_is_held(server)


def test_past_a_limit_the_refusal_comes_under_a_cap_on_memory_and_time(server):
    for process in server.processes():
        size, seconds = process.memory_info().vms + GIGABYTE, round(sum(process.cpu_times()[:2]))
        process.rlimit(resource.RLIMIT_AS, (size, size))
        process.rlimit(resource.RLIMIT_CPU, (seconds + 60, seconds + 60))
    check_error(ask(server, [5] * 1_000_000), 400, "4096")
    check_error(ask(server, "Little Anna " * 1_000_000), 400, "4096")
    check_error(ask(server, [5], max_tokens=10**12), 400, "4096")
    check_error(ask(server, [5], allowed_token_ids=[5] * 1_000_000), 400, "the limit is 1024")
    assert ask(server, [5]).ok
