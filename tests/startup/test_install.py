"""Installed outside the checkout, the package runs the main job with no other flag."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.server import ROOT, Server, mtp
from vllm_ascend_mtp.config.environment import CPU_BUILDS

UV = Path(sys.executable).with_name("uv")
GIGABYTE = 10**9
pytestmark = pytest.mark.simulated


def uv(*arguments):
    subprocess.run([UV, "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    uv("venv", "--python", sys.executable, folder)
    yield folder
    subprocess.run(["rm", "-rf", folder], check=True)


def built_wheel(folder):
    uv("build", "--out-dir", folder, ROOT)  # By way of the sdist, so that it is tested too.
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(_):
    return f"vllm-ascend-mtp @ git+{ROOT.as_uri()}"


def loaded_and_built_for_cuda(processes):
    """The packages, torch aside, whose loaded libraries would not load beside a CPU build."""
    files = {each.path for process in processes for each in process.memory_maps()}
    return {
        package
        for file in files
        if (package := file.partition("site-packages/")[2].partition("/")[0])
        and package not in ("torch", "nvidia")
        and b"libtorch_cuda.so\0" in Path(file).read_bytes()
    }


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_the_main_job_runs_and_stops_cleanly(source, environment, demo_model, judge, tmp_path):
    uv(
        *("pip", "install", "--python", environment / "bin/python"),
        *("--constraint", ROOT / "constraints.txt", "--reinstall-package", "vllm-ascend-mtp"),
        source(tmp_path),
    )
    command = str(environment / "bin/vllm")
    with Server(demo_model, *mtp(3), observed=False, command=command, cwd=tmp_path) as server:
        messages = [{"role": "user", "content": "Tell me a story."}]
        options = {"temperature": 0, "max_tokens": 60, "return_token_ids": True}
        reply = server.post("/v1/chat/completions", messages=messages, **options).json()
        sample = reply["prompt_token_ids"], reply["choices"][0]["token_ids"]
        assert judge.verdict([sample]).within_margin == 1
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0
        (ledger,) = server.rpc("step_ledger")
        assert ledger["decode_steps"] > ledger["eager_decode_steps"] == ledger["host_waits"] == 0
        assert "the NPU is simulated" in server.log
        assert sum(p.memory_full_info().pss for p in server.processes()) < 3 * GIGABYTE
        assert loaded_and_built_for_cuda(server.processes()) == CPU_BUILDS.keys() - {"torch"}
        assert server.stop() == 0
        assert server.wait_until_gone() == []
