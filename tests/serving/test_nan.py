"""A request whose activations turn NaN ends with an error, and spoils no other."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from tests.harness.layouts import FEW_GRAPHS
from tests.harness.server import Server, mtp, simulating
from tests.harness.trial import CHUNKED, run_trial
from vllm_ascend_mtp.reference.language import prompt_ids

BAD = 383  # No story uses this token.
STORY = prompt_ids(230, seed=8)
# So few blocks that each is soon used again.
SMALL_CACHE = "--block-size", 16, "--num-gpu-blocks-override", 52


@pytest.fixture(scope="module")
def nan_server(demo_model, tmp_path_factory):
    model = shutil.copytree(demo_model, tmp_path_factory.mktemp("nan") / "model")
    for file in model.glob("*.safetensors"):
        weights = load_file(file)
        if "model.embed_tokens.weight" in weights:
            weights["model.embed_tokens.weight"][BAD] = float("nan")
            save_file(weights, file, {"format": "pt"})
    with Server(model, *mtp(3), *CHUNKED, *FEW_GRAPHS, *SMALL_CACHE) as server:
        yield server


def check_fails(server, prompt, **options):
    reply = server.post("/v1/completions", prompt=prompt, max_tokens=8, **options)
    assert reply.status_code == 500
    assert "holds NaN" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ([0, BAD], {"temperature": 0}),
        ([0, BAD, *STORY[1:20]], {"temperature": 1, "logprobs": 2}),
        ([*STORY[:50], BAD, *STORY[50:]], {"temperature": 0, "prompt_logprobs": 0}),
        (STORY[:9], {"temperature": 0, "allowed_token_ids": [BAD]}),
    ],
    ids=["last token", "in rows", "in mid-prompt", "sampled"],
)
def test_it_ends_with_an_error_that_says_so(nan_server, prompt, options):
    check_fails(nan_server, prompt, **options)


def test_its_neighbours_and_successors_stay_right(nan_server, judge):
    jobs = [(prompt_ids(5 + 7 * seed, seed), 40) for seed in range(14)]
    spoilers = [[*prompt_ids(10 + 9 * n, seed=50 + n), BAD, *STORY[1:40]] for n in range(10)]
    with ThreadPoolExecutor(2) as pool:
        failures = [pool.submit(check_fails, nan_server, prompt) for prompt in spoilers]
        run_trial(nan_server, judge, 3, jobs, clients=4).check()
        for failure in failures:
            failure.result()
    run_trial(nan_server, judge, 3, jobs[::-1], clients=4, cache_salt="again").check()
    (ledger,) = nan_server.rpc("step_ledger")
    assert ledger["all_host_waits"] == (0 if simulating() else None)


def test_a_healthy_prefix_of_it_serves_no_other_request(nan_server, judge):
    """The second request shares the first's blocks in the very step that spoils them."""
    story = prompt_ids(60, seed=21)
    hits, preempted = map(nan_server.metric, ("prefix_cache_hits_total", "num_preemptions_total"))
    assert nan_server.post("/pause?mode=keep").ok
    with ThreadPoolExecutor(2) as pool:
        spoiler = pool.submit(check_fails, nan_server, [*story[:50], BAD, story[50]])
        time.sleep(1)
        sharer = pool.submit(nan_server.generate, story, 40)
        time.sleep(1)
        assert nan_server.post("/resume").ok
    spoiler.result()
    assert nan_server.metric("prefix_cache_hits_total") > hits
    assert nan_server.metric("num_preemptions_total") == preempted + 2
    later = nan_server.generate(story[:55], 40)
    assert judge.verdict([(story, sharer.result()), (story[:55], later)]).within_margin == 1


def test_it_is_zeroing_that_protects_the_next_owners_of_its_blocks(nan_server):
    def answers():
        bodies = [{"prompt": prompt_ids(3, seed), "max_tokens": 8} for seed in range(6)]
        replies = [nan_server.post("/v1/completions", temperature=0, **body) for body in bodies]
        return [reply.ok and reply.json()["choices"][0]["text"] for reply in replies]

    def answers_after_nan():
        for _ in range(14):  # Until every block has been filled with NaN.
            check_fails(nan_server, [0, *[BAD] * 62])
        return answers()

    healthy = answers()
    assert all(healthy)
    assert answers_after_nan() == healthy
    nan_server.rpc("stop_zeroing")
    assert answers_after_nan() != healthy
