"""Real models in the layouts that operators publish, on shapes alone."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.harness.layouts import serve
from tests.harness.server import mtp
from tests.harness.trial import CHUNKED
from tests.migration.commands import (
    BASE,
    ENVIRONMENT,
    decode_server,
    drafts,
    one_node,
    prefill_server,
    ranks,
)
from tests.preflight.models import DEEPSEEK_V3, DEEPSEEK_V32, GLM_52
from vllm_ascend_mtp import cli
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

EP320 = (
    f"{BASE} {ranks(320, 1)} --max-num-seqs 48 --max-model-len 8192 "
    f"--max-num-batched-tokens 256 {drafts(1)}"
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


def preflight(model, chip, *flags):
    command = [sys.executable, "-m", "vllm_ascend_mtp.cli", "preflight", model, "--chip", chip]
    command += ["--json", *map(str, flags)]
    run = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | ENVIRONMENT)
    report = json.loads(run.stdout)
    assert run.returncode == bool(report["problems"])
    return report


@pytest.fixture
def examine(tmp_path):
    def examine(config, chip, command):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
        return preflight(tmp_path / "config.json", chip, *shlex.split(command))

    return examine


@pytest.mark.parametrize(
    ("config", "chip", "command", "most_over_floor"),
    [
        pytest.param(DEEPSEEK_V3, "A2", f"{one_node()} --batch 1,16", 1.15, id="V3, two A2 nodes"),
        pytest.param(DEEPSEEK_V3, "A3", decode_server(), 1.15, id="V3, decode server"),
        pytest.param(DEEPSEEK_V3, "A3", prefill_server(), None, id="V3, prefill server"),
        pytest.param(DEEPSEEK_V3, "A3", LONG_PREFILL, None, id="V3, long prefill"),
        pytest.param(DEEPSEEK_V3 | {"n_routed_experts": 320}, "A3", EP320, 1.3, id="V3, EP 320"),
        pytest.param(DEEPSEEK_V32, "A3", one_node(2, 8), None, id="V3.2, one node"),
        pytest.param(GLM_52, "A3", MILLION, None, id="GLM-5.2, 1M tokens"),
    ],
)
def test_a_published_layout_keeps_every_contract(examine, config, chip, command, most_over_floor):
    report = examine(config, chip, command)
    assert report["problems"] == []
    *decodes, prefill = report["steps"]
    assert prefill["kind"] == "prefill"
    for step in decodes:
        print(step["batch"], step["context"], step["bytes_over_floor"], step["counts"])
        assert step["counts"]["host_waits"] == 0
        if "--enforce-eager" not in command:
            assert step["counts"]["graph_replays"] == 2
            assert step["counts"]["launches"] <= 12
        if most_over_floor:
            assert 1 <= step["bytes_over_floor"] <= most_over_floor


def test_a_layout_that_does_not_fit_or_is_refused_is_a_problem(examine):
    shallow = DEEPSEEK_V3 | {"num_hidden_layers": 6}
    (problem, *_) = examine(shallow, "A2", "--max-model-len 4096 --max-num-seqs 1")["problems"]
    assert (problem["kind"], "Use more ranks" in problem["message"]) == ("memory", True)
    (problem,) = examine(shallow, "A2", "--pipeline-parallel-size 2")["problems"]
    assert (problem["kind"], "pipeline parallelism" in problem["message"]) == ("refused", True)


def test_a_broken_contract_is_a_problem(examine):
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
    for name in "collectives", "graph_replays", "launches", "operators":
        assert round((long[name] - short[name]) / steps) == step["counts"][name], name
    assert report["memory"]["weight_bytes"] == loading["weights"]
