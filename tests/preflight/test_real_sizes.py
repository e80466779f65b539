"""Real models in the layouts that operators publish, on shapes alone."""

from functools import cache
from itertools import product

import pytest

from benchmarks.models import DEEPSEEK_V3, DEEPSEEK_V32, GLM_52
from tests.demo_checkpoint import derived
from tests.harness.layouts import serve
from tests.harness.server import mtp
from tests.harness.trial import CHUNKED
from tests.migration.commands import (
    BASE,
    decode_server,
    drafts,
    flag,
    one_node,
    prefill_server,
    ranks,
)
from tests.preflight.command import examine, preflight
from vllm_ascend_mtp import cli
from vllm_ascend_mtp.reference.language import prompt_ids
from vllm_ascend_mtp.tools.preflight.report import Memory

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

EP320 = (
    f"{BASE} {ranks(320, 1)} --max-num-seqs 48 --max-model-len 8192 "
    f"--max-num-batched-tokens 256 {drafts(1)} --enable-eplb"
)
MILLION = (
    f"{BASE} {ranks(4, 8)} --decode-context-parallel-size 8 --cp-kv-cache-interleave-size 128 "
    f"--max-model-len 1048576 --max-num-seqs 4 --max-num-batched-tokens 256 {drafts(3)}"
)
LONG_PREFILL = (
    f"{BASE} {ranks(1, 16)} --prefill-context-parallel-size 2 --decode-context-parallel-size 2 "
    f"--cp-kv-cache-interleave-size 128 --max-model-len 136000 --max-num-seqs 4 "
    f"--enforce-eager {drafts(3)}"
)
LAYOUTS = {
    "V3, two A2 nodes": (DEEPSEEK_V3, "A2", f"{one_node()} --batch 1,16"),
    "V3, decode server": (DEEPSEEK_V3, "A3", decode_server()),
    "V3, prefill server": (DEEPSEEK_V3, "A3", prefill_server()),
    "V3, long prefill": (DEEPSEEK_V3, "A3", LONG_PREFILL),
    "V3, EP 320": (DEEPSEEK_V3, "A3", EP320),
    "V3.2, one node": (DEEPSEEK_V32, "A3", f"{one_node(2, 8)} --batch 16"),
    "GLM-5.2, 1M tokens": (GLM_52, "A3", MILLION),
}

MOST_OVER_FLOOR = 1.15
PADDING = "the rows that pad a step to one token a TP rank are routed to experts too"
ACTIVATIONS = "the floor has no activations, and 96 tokens of 128 heads meet only one expert"
SELECTIONS = "each of a request's 1 + K tokens reads its own selection, and the floor counts one"
GATHERING = "under DCP each token's selection is copied out at full length, and then read"
LAYER_LAUNCHES = "a layer with experts takes 43 launches, and the target leaves it 37"
# By layout and by whether the step holds a lone request: the cause, and the most that it may cost.
MISSES = {
    ("V3, prefill server", "lone"): (PADDING, 1.76),
    ("V3, EP 320", "batched"): (ACTIVATIONS, 1.29),
    ("V3.2, one node", "batched"): (SELECTIONS, 1.18),
    ("V3.2, one node", "lone"): (PADDING, 1.46),
    ("GLM-5.2, 1M tokens", "batched"): (GATHERING, 1.45),
    ("GLM-5.2, 1M tokens", "lone"): (f"{PADDING}; {GATHERING}", 1.63),
}


@cache
def report_on(layout):
    return examine(*LAYOUTS[layout], cold=layout == "V3, prefill server")


def bytes_over_floor(layout, load):
    *decodes, _ = report_on(layout)["steps"]
    steps = [step for step in decodes if (step["batch"] == 1) == (load == "lone")]
    for step in steps:
        print(step["batch"], step["context"], step["floor"], step["bytes_by_operator"])
    return max(step["bytes_over_floor"] for step in steps)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_published_layout_keeps_every_contract(layout):
    report = report_on(layout)
    assert report["problems"] == []
    *decodes, prefill = report["steps"]
    assert prefill["kind"] == "prefill"
    for step in decodes:
        print(step["batch"], step["context"], step["bytes_over_floor"], step["counts"])
        assert step["counts"]["host_waits"] == 0
        if "--enforce-eager" not in LAYOUTS[layout][2]:
            assert step["counts"]["graph_replays"] == 2
            assert step["counts"]["launches"] <= 12
        assert step["bytes_over_floor"] >= 1
        assert step["estimate"]["device_ms"] > step["projection"]["step_ms"]


def test_the_prefill_server_also_fits_as_vllm_ascends_tutorial_starts_it():
    """With HCCL_BUFFSIZE=256, and 0.9 of the device."""
    memory = Memory(**report_on("V3, prefill server")["memory"])
    smaller_buffer = 2 * (1024 - 256) << 20
    needed = memory.weight_bytes + memory.working_bytes + memory.bytes_for(1, 65536)
    assert needed - smaller_buffer <= 0.9 * memory.device_bytes


def expected_to_fail_if_missed(case):
    if case not in MISSES:
        return case
    miss = pytest.mark.xfail(reason=MISSES[case][0], raises=AssertionError, strict=True)
    return pytest.param(*case, marks=miss)


@pytest.mark.parametrize(
    ("layout", "load"), list(map(expected_to_fail_if_missed, product(LAYOUTS, ["batched", "lone"])))
)
def test_a_decode_step_moves_little_more_than_its_floor(layout, load):
    assert bytes_over_floor(layout, load) <= MOST_OVER_FLOOR


@pytest.mark.parametrize(("layout", "load"), MISSES)
def test_a_step_that_moves_more_gets_no_worse(layout, load):
    assert bytes_over_floor(layout, load) <= MISSES[layout, load][1]


@cache
def launches_in_a_long_prefill():
    """A prompt with no cached context, beside a full set of rows."""
    one_graph = flag("compilation", decode_cudagraph_capture_request_sizes=[16])
    command = (
        f"{BASE} {ranks(4, 4)} --max-num-seqs 16 --max-model-len 4096 "
        f"--max-num-batched-tokens 4096 {drafts(3)} {one_graph} --batch 16"
    )
    report = examine(DEEPSEEK_V3, "A3", command)
    prefill = report["steps"][-1]
    print(prefill["counts"])
    assert (report["problems"], prefill["tokens"], prefill["context"]) == ([], 4095, 0)
    return prefill["counts"]["launches"]


@pytest.mark.xfail(reason=LAYER_LAUNCHES, raises=AssertionError, strict=True)
def test_a_long_prefill_launches_only_what_it_needs():
    assert launches_in_a_long_prefill() <= 2400


def test_a_long_prefill_launches_no_more_than_it_did():
    assert launches_in_a_long_prefill() <= 2610


@pytest.mark.parametrize("family", ["deepseek-v3", "glm-4", "glm-4-lite"])
def test_tokens_are_dispatched_only_where_no_two_ranks_share_them(family):
    """Or the sum over TP would count the experts' output twice, which the judge hardly sees."""
    layout = f"--enable-expert-parallel {ranks(2, 2)} --batch 2 --context 200".split()
    report = preflight(derived(family, None), "A2", *mtp(1), *CHUNKED, *layout)
    kinds = {each["kind"] for each in report["steps"][0]["collectives"]}
    assert (report["problems"], "dispatch" in kinds) == ([], family == "deepseek-v3")


def test_a_layout_that_does_not_fit_or_is_refused_is_a_problem():
    shallow = DEEPSEEK_V3 | {"num_hidden_layers": 6}
    (problem, *_) = examine(shallow, "A2", "--max-model-len 4096 --max-num-seqs 1")["problems"]
    assert (problem["kind"], "Use more ranks" in problem["message"]) == ("memory", True)
    (problem,) = examine(shallow, "A2", "--pipeline-parallel-size 2")["problems"]
    assert (problem["kind"], "pipeline parallelism" in problem["message"]) == ("refused", True)


def test_a_broken_contract_is_a_problem():
    odd = DEEPSEEK_V3 | {
        "num_hidden_layers": 4,
        "n_routed_experts": 2056,
        "moe_intermediate_size": 64,
    }
    problems = examine(odd, "A2", "--max-model-len 512 --max-num-seqs 1")["problems"]
    assert {problem["kind"] for problem in problems} == {"contract"}
    assert any("npu_grouped_matmul" in problem["message"] for problem in problems)


@pytest.mark.parametrize("text", ["{", "[]", '{"hidden_size": 1}'])
def test_a_file_that_is_no_config_is_named(tmp_path, capfd, text):
    (tmp_path / "config.json").write_text(text)
    assert cli.main(["preflight", str(tmp_path), "--chip", "a3"]) == 1
    assert f"{tmp_path / 'config.json'} is not" in capfd.readouterr().err


@pytest.mark.ranks
def test_its_counts_are_those_of_a_real_run(demo_model):
    layout = "--tensor-parallel-size", 2, "--enable-expert-parallel"
    report = preflight(demo_model, "A2", *mtp(3), *CHUNKED, *layout, "--batch", 1, "--context", 200)
    step = report["steps"][0]
    with serve(demo_model, 3, *layout, "--no-async-scheduling") as server:

        def totals(max_tokens, seed):
            server.rpc("watch_operators")
            before = server.ask_every_rank("step_ledger")[0]
            server.generate(prompt_ids(140, seed), max_tokens)
            ledger = server.ask_every_rank("step_ledger")[0]
            counts = {name: ledger[name] - before[name] for name in ledger}
            return counts | {"operators": sum(server.rpc("watched_operators")[0].values())}

        totals(4, seed=0)
        short, long = totals(10, seed=1), totals(60, seed=2)
        loading = server.rpc("loading")[0]
    steps = long["decode_steps"] - short["decode_steps"]
    for name in "collectives", "graph_replays", "launches", "operators", "ai_cpu_kernels":
        assert round((long[name] - short[name]) / steps) == step["counts"][name], name
    assert report["memory"]["weight_bytes"] == loading["weights"]
