"""Each fused path against the plain one, on a model that is wide enough to unlock them all."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.demo_checkpoint import derived
from tests.harness.layouts import DP2, EP, INT8_INDEXER, INT8_LATENT, serve
from tests.harness.trial import check_decoding_stays_in_graphs, mixed_jobs, run_trial
from tests.matrix.trial import judge_of
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

WIDE, LAYERS = "deepseek-v3-wide", 2
PLAIN = {"enable_mlapo": False, "multistream_overlap_shared_expert": False, "weight_nz_mode": 0}
PROLOG, SWIGLU = "npu::npu_mla_prolog_v3", "npu::npu_dequant_swiglu_quant"
NORM = "npu::npu_add_rms_norm_dynamic_quant"
INT8_CACHES = INT8_LATENT + INT8_INDEXER
JOBS = [(prompt_ids(length, seed=length), 70) for length in (3, 66, 470)]


def run(server, quantized):
    """The judged server's log-probabilities, and the operators that gave them."""
    run_trial(server, judge_of(WIDE, quantized), 3, JOBS).check()
    check_decoding_stays_in_graphs(server)
    server.rpc("watch_operators")
    (choice,) = server.choices(*JOBS[1], logprobs=0)
    return torch.tensor(choice["logprobs"]["token_logprobs"]), server.rpc("watched_operators")[0]


def check_a_long_prompt_leaves_decodes_the_prolog(server):
    server.rpc("watch_eager_passes")
    with ThreadPoolExecutor(1) as pool:
        decoding = pool.submit(server.generate, prompt_ids(3, seed=1), 60)
        while not decoding.done():
            server.generate(prompt_ids(64, seed=1), 1)
    (steps,) = server.rpc("watched_eager_passes")
    assert {step["operators"].get(PROLOG) for step in steps if step["holds_decodes"]} == {LAYERS}


@pytest.mark.parametrize(
    ("quantized", "fused"),
    [(None, {PROLOG}), ("W8A8_DYNAMIC", {PROLOG, SWIGLU, NORM})],
    ids=["bf16", "int8"],
)
def test_the_fused_paths_agree_with_the_plain_ones(quantized, fused):
    model, tiled = derived(WIDE, quantized), json.dumps({"weight_nz_mode": 2})
    with serve(model, 3, "--additional-config", tiled) as server:
        logprobs, operators = run(server, quantized)
        (loading,) = server.rpc("loading")
        check_a_long_prompt_leaves_decodes_the_prolog(server)
    with serve(
        model, 3, "--additional-config", json.dumps(PLAIN), fault="no_fused_quantization"
    ) as server:
        expected, plain_operators = run(server, quantized)
    assert (operators.keys() - plain_operators.keys()) & {PROLOG, SWIGLU, NORM} == fused
    assert sum(operators.values()) < sum(plain_operators.values())
    torch.testing.assert_close(logprobs, expected, atol=0.05, rtol=0)

    sizes = [sum(layer.values()) for layer in loading["layers"]]
    assert 0 < loading["passing"] <= max(sizes)
    if quantized:
        assert sum(layer["torch.int8"] for layer in loading["layers"]) > 0.85 * sum(sizes)


@pytest.mark.parametrize(
    ("family", "quantized", "caches"),
    [("glm-5.2-wide", "W8A8", ()), ("deepseek-v3.2-wide", "W8A8_DYNAMIC", INT8_CACHES)],
    ids=["shared selections", "int8 caches"],
)
def test_a_sparse_model_passes_the_judge_with_the_prolog(family, quantized, caches):
    """The prolog then also writes the rows that the indexer makes its queries of."""
    with serve(derived(family, quantized), 3, *caches) as server:
        server.rpc("watch_operators")
        run_trial(server, judge_of(family, quantized), 3, mixed_jobs(3, ordinary=0)).check()
        assert server.rpc("watched_operators")[0].keys() >= {PROLOG, SWIGLU}
        check_decoding_stays_in_graphs(server)
        assert "Not in use: none." in server.log


@pytest.mark.ranks
def test_the_tuned_path_on_two_ranks_passes_the_judge():
    with serve(derived(WIDE, "W8A8"), 3, *DP2, *EP) as server:
        server.rpc("watch_operators")
        run_trial(server, judge_of(WIDE, "W8A8"), 3, mixed_jobs(3, ordinary=2)).check()
        operators = server.rpc("watched_operators")[0]
        check_decoding_stays_in_graphs(server, ranks=2)
        assert server.log.count("Not in use: none.") == 2
        assert server.metric("ascend_plain_form") == 0
    dispatched, gathered = "npu::npu_moe_distribute_dispatch_v2", "npu::npu_moe_finalize_routing"
    assert operators.keys() >= {PROLOG, SWIGLU, NORM, dispatched, gathered}
