"""Preflight's times, on DeepSeek-V3 with a few layers."""

import json
import shlex
from functools import cache

import pytest

from benchmarks.estimates import targets
from benchmarks.estimates.cases import CASES, GREEDY, TEMPERATURE, TOP_P, Case
from benchmarks.models import DEEPSEEK_V3
from tests.harness.program import run_module
from tests.migration.commands import drafts, flag
from tests.preflight.command import examine
from vllm_ascend_mtp import cli

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

SHALLOW = DEEPSEEK_V3 | {"num_hidden_layers": 5}
LAYOUT = (
    "--enable-expert-parallel --data-parallel-size 16 --tensor-parallel-size 2 --max-num-seqs 8 "
    "--max-model-len 2048 --max-num-batched-tokens 1024 --context 1024 "
    f"{flag('compilation', decode_cudagraph_capture_request_sizes=[8])}"
)


@cache
def report_with(flags="", recipe="W8A8"):
    report = examine(SHALLOW, "A3", f"{LAYOUT} {drafts(3)} --quantize {recipe} {flags}")
    assert report["problems"] == []
    return report


def decode(report):
    return report["steps"][0]["estimate"]


def test_the_figures_of_a_step_agree_with_each_other_and_with_its_trace(tmp_path):
    file = tmp_path / "trace.json"
    ignored = flag("additional", enable_fused_mc2=1, fuse_muls_add=True)
    report = report_with(f"--acceptance 2.5 --prefill 2x400 --trace {file} {ignored}")
    assert [each["setting"] for each in report["ignored"]].count("enable_fused_mc2") == 1
    assert (report["built_in"], report["eager_drafter"]) == (["fuse_muls_add"], None)
    time, prefill = decode(report), report["steps"][-1]
    assert sum(time["ms_by_operator"].values()) == pytest.approx(time["device_ms"])
    assert time["token_ms"] == pytest.approx(time["step_ms"] / 2.5)
    # The two dies of a DP rank are one card.
    assert time["tokens_per_second_per_card"] == pytest.approx(8 * 1000 / time["token_ms"])
    assert 0 < time["unmeasured_share"] < 1
    assert (prefill["batch"], prefill["tokens"], prefill["context"]) == (2, 800, 0)
    assert prefill["estimate"]["first_token_ms"] == pytest.approx(prefill["estimate"]["step_ms"])

    events = json.loads(file.read_text())["traceEvents"]
    kernels = [e for e in events if e["pid"] == 1 and e.get("cat", "").endswith("kernel")]
    assert len(kernels) == time["kernels"]
    assert sum(each["args"]["alone_us"] for each in kernels) == pytest.approx(
        1e3 * time["kernel_ms"]
    )
    assert len({each["tid"] for each in kernels}) > 1  # The shared expert has its own stream.


def test_a_wait_keeps_the_device_idle_and_two_replays_do_not():
    ours = decode(report_with())
    waiting = decode(report_with(flag("additional", lengths="exact")))
    assert ours["step_ms"] == pytest.approx(ours["device_ms"])
    assert waiting["step_ms"] > waiting["device_ms"] + 0.073


def test_skew_and_int4_change_the_experts_work_and_not_attentions():
    plain = decode(report_with())["ms_by_operator"]
    skewed = decode(report_with("--skew 3"))["ms_by_operator"]
    int4 = report_with(recipe="W4A8")
    assert "W4A8" in int4["layout"]
    assert int4["memory"]["weight_bytes"] < report_with()["memory"]["weight_bytes"]
    experts, attention = "npu_grouped_matmul", "npu_fused_infer_attention_score_v2"
    assert plain[experts] < skewed[experts]
    read = [each["steps"][0]["bytes_by_operator"][experts] for each in (int4, report_with())]
    assert 0.5 < read[0] / read[1] < 0.6
    assert skewed[attention] == pytest.approx(plain[attention])


def test_times_from_an_npu_change_their_own_prices(tmp_path):
    file = tmp_path / "times.json"
    times = {"version": 1, "device": "Ascend910_9382", "simulated": False}
    times |= {"kernels": {"gating": {"16": 500, "2048": 5000}}, "overheads": {"replay": 5050}}
    file.write_text(json.dumps(times), encoding="utf-8-sig")
    plain, corrected = decode(report_with()), decode(report_with(f"--calibration {file}"))
    # Two layers and three draft passes choose experts, for 16 tokens or fewer.
    assert 5 * 0.2 < corrected["ms_by_operator"]["npu_moe_gating_top_k"] < 5 * 0.51
    assert corrected["host_ms"] == pytest.approx(plain["host_ms"] + 2 * 5)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_step_of_the_benchmark_is_the_step_that_it_names(case):
    config, flags = case.config | {"num_hidden_layers": 4}, case.flags(baseline=False)
    report = examine(config, case.chip, shlex.join(flags))
    assert report["problems"] == []
    step = report["steps"][-1 if case.chunk else 0]
    assert (step["batch"], step["tokens"]) == (
        case.requests,
        case.chunk or case.requests * (1 + case.drafts),
    )
    assert step["context"] + step["tokens"] // case.requests == pytest.approx(case.tokens, abs=8)


def test_a_target_is_judged_once_its_steps_are_estimated():
    assert len({case.name for case in CASES}) == len(CASES)
    assert targets.text({TOP_P.name: {"step_ms": 104}}) == ""
    estimates = {
        case.name: {"step_ms": ms} for case, ms in [(GREEDY, 100), (TOP_P, 104), (TEMPERATURE, 101)]
    }
    rows = [line.replace(" ", "").split("|")[2:5] for line in targets.text(estimates).splitlines()]
    assert rows[2:] == [["1.040", "1.03", "missed"], ["1.010", "1.01", "met"]]


def test_an_eager_drafter_costs_what_a_command_without_it_saves():
    server = "--reasoning-parser glm45 --tool-call-parser glm47 --enable-auto-tool-choice"
    eager, usual = report_with(f"{drafts(3, enforce_eager=True)} {server}"), report_with()
    launches = [report["steps"][0]["counts"]["launches"] for report in (eager, usual)]
    times = {key: decode(eager)[key] - decode(usual)[key] for key in ("host_ms", "step_ms")}
    assert eager["eager_drafter"] == pytest.approx({"launches": launches[0] - launches[1], **times})
    assert launches[0] - launches[1] == pytest.approx(3 * 100, rel=0.3)  # As the log says.


def test_the_text_leads_with_an_operators_questions(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHALLOW))
    flags = Case("", SHALLOW, 32, 1, 1, 1500, 1, chunk=256).flags(baseline=False)
    run = run_module("vllm_ascend_mtp.cli", "preflight", tmp_path, *flags)
    head = run.stdout.partition("Memory per rank")[0]
    assert "Every time is an estimate" in head, run.stderr
    rows = "does it fit", "first token", "time per token", "largest costs"
    assert sorted(rows, key=head.index) == list(rows)
    assert "Prefill of 256 tokens, after 1,244 cached" in run.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--acceptance 4.5", "more than the 4 tokens"),
        ("--prefill 4x1000", "does not fit in one step"),
        ("--reasoning-parser glm46", "invalid reasoning parser: glm46"),
        (drafts("three"), "num_speculative_tokens: Input should be"),
        (flag("kv-transfer", kv_connector="Other", kv_role="kv_producer"), "'Other' is not"),
        ("--calibration missing.json", "missing.json cannot be read"),
    ],
)
def test_an_option_that_cannot_hold_is_refused(flags, cause):
    (problem,) = examine(SHALLOW, "A3", f"{LAYOUT} {drafts(3)} {flags}")["problems"]
    assert (problem["kind"], cause in problem["message"]) == ("refused", True), problem


def test_a_trace_that_cannot_be_written_is_refused_first(tmp_path, capfd):
    assert cli.main(["preflight", "none", "--chip", "a3", "--trace", f"{tmp_path}/no/file"]) == 1
    assert "--trace" in capfd.readouterr().err
