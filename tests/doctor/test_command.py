"""`vllm-ascend-mtp doctor`, as a user runs it."""

import json
import os
import subprocess
import sys
from itertools import pairwise

import pytest
import torch
import torch_npu

import vllm_ascend_mtp
from tests.harness.server import SIMULATE, simulating
from vllm_ascend_mtp import cli
from vllm_ascend_mtp.tools.doctor import machine, pair
from vllm_ascend_mtp.tools.doctor.cases import CASES, PAIR_CASES
from vllm_ascend_mtp.worker import probe

COMMAND = [sys.executable, "-m", "vllm_ascend_mtp.cli", "doctor"]


@pytest.fixture
def doctor(capfd, monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")  # So that it is restored.

    def run(*flags):
        status = cli.main(["doctor", "--json", *flags])
        report = json.loads(capfd.readouterr().out)
        assert status == (0 if report["healthy"] else 1)
        return report["healthy"], {check["name"]: check for check in report["checks"]}

    return run


def install_metadata(folder, name, version):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


@pytest.mark.slow
def test_a_healthy_machine_passes_every_case_and_prints_only_json():
    run = subprocess.run([*COMMAND, "--json"], stdout=subprocess.PIPE, text=True)
    report = json.loads(run.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert [check for check in checks.values() if check["status"] == "failed"] == []
    assert (run.returncode, report["healthy"], report["simulated"]) == (0, True, simulating())
    assert ("SIMULATED" in checks["chip"]["detail"]) == simulating()
    assert len(checks) == len(report["checks"])
    for case in CASES + (PAIR_CASES if torch.npu.device_count() > 1 else []):
        assert checks[case.name]["status"] == "ok"
        assert ("replayed" in checks[case.name]["detail"]) == ("acl" in case.graphs)


def test_the_table_shows_a_failure_with_its_remedy(monkeypatch, capfd):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    monkeypatch.setattr(torch_npu, "npu_swiglu", lambda x: x[:, :128])
    assert cli.main(["doctor", "--only", "swiglu"]) == 1
    *lines, summary = capfd.readouterr().out.splitlines()
    row, remedy = next(pair for pair in pairwise(lines) if pair[0].startswith("FAILED"))
    assert row.split()[:3] == ["FAILED", "SwiGLU", "eager:"]
    assert "Upgrade CANN" in remedy
    assert summary.endswith("1 failed")


@pytest.mark.slow
def test_torchair_replays_attention_with_lengths_on_the_device(doctor):
    name = "MLA decode, history, 3 x 4, DCP"
    healthy, checks = doctor("--torchair", "--only", name)
    assert healthy
    assert checks[name]["detail"].endswith(" torchair")


def test_a_filter_that_matches_nothing_is_not_a_pass(doctor):
    healthy, checks = doctor("--only", "no such check")
    assert not healthy
    assert "no such check" in checks["operators"]["detail"]


@pytest.mark.simulated
def test_without_an_npu_it_says_so_and_how_to_simulate():
    env = {name: value for name, value in os.environ.items() if name != SIMULATE}
    run = subprocess.run(COMMAND, env=env, capture_output=True, text=True)
    assert run.returncode == 1
    for advice in ("no Ascend driver", f"{SIMULATE}=1", "pip install torch-npu==2.14.0"):
        assert advice in run.stdout
    assert "Traceback" not in run.stderr


def test_a_wrong_version_stops_before_the_device(doctor, tmp_path, monkeypatch):
    install_metadata(tmp_path, "vllm", "0.35.01")
    monkeypatch.syspath_prepend(tmp_path)
    healthy, checks = doctor()
    assert not healthy
    assert checks["vllm"]["detail"] == "0.35.01"
    assert "pip install vllm==0.35.0" in checks["vllm"]["remedy"]
    assert checks["operators"]["status"] == "skipped"
    assert "chip" not in checks


@pytest.fixture
def ascend_host(monkeypatch, tmp_path):
    monkeypatch.delenv(SIMULATE, raising=False)
    monkeypatch.setattr(probe, "attached", None)
    monkeypatch.setattr(vllm_ascend_mtp, "_DRIVER_NODE", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", None)
    install_metadata(tmp_path, "torch_npu", "2.14.0.post1")
    monkeypatch.syspath_prepend(tmp_path)


def test_an_ascend_host_shows_its_releases(doctor, ascend_host, monkeypatch):
    class Utilities:
        get_cann_version = {"DRIVER": "24.1.rc3", "CANN": "9.1.0"}.get

    monkeypatch.setattr(torch_npu.npu, "utils", Utilities, raising=False)
    healthy, checks = doctor("--only", "swiglu")
    assert healthy
    shown = [(checks[name]["status"], checks[name]["detail"]) for name in ("driver", "CANN")]
    assert shown == [("warning", "24.1.rc3"), ("ok", "9.1.0")]
    assert checks["chip"]["status"] == "ok"


def test_a_torch_npu_that_does_not_import_points_to_cann(doctor, ascend_host, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    healthy, checks = doctor()
    assert not healthy
    assert "set_env.sh" in checks["import torch_npu"]["remedy"]


@pytest.mark.parametrize(
    ("found", "wanted", "status"),
    [
        ("25.0.RC1", "25.0", "ok"),
        ("25.5.1", "25.0", "ok"),
        ("8.3.RC2", "9.1.0", "warning"),
        ("9.10.0", "9.2.0", "ok"),
        ("", "9.1.0", "warning"),
    ],
)
def test_releases_are_compared_by_number(found, wanted, status):
    assert machine.check_release("CANN", found, wanted).status == status


@pytest.mark.parametrize(
    ("name", "value"),
    [("TASK_QUEUE_ENABLE", "2"), ("PYTORCH_NPU_ALLOC_CONF", "pin_memory_expandable_segments:True")],
)
def test_settings_that_forbid_capture_are_named(doctor, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    healthy, checks = doctor()
    assert not healthy
    assert name in checks["environment"]["remedy"]


def test_one_npu_skips_the_cases_for_two(doctor, monkeypatch):
    monkeypatch.setattr(torch.npu, "device_count", lambda: 1)
    healthy, checks = doctor("--only", "two NPUs")
    assert healthy
    assert {checks[case.name]["status"] for case in PAIR_CASES} == {"skipped"}


@pytest.mark.parametrize(
    ("program", "timeout", "problem"),
    [("exit 3", 600, "a rank stopped"), ("exec sleep 600", 0, "no answer")],
)
def test_a_rank_that_dies_or_hangs_is_a_failure(monkeypatch, tmp_path, program, timeout, problem):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n{program}\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(pair, "_TIMEOUT_S", timeout)
    (result,) = pair.check_pair([PAIR_CASES[0].name])
    assert result.status == "failed"
    assert problem in result.detail
