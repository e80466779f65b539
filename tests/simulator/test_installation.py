import importlib.util
import shutil
import subprocess
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from vllm_ascend_mtp import simulator
from vllm_ascend_mtp.simulator import build
from vllm_ascend_mtp.simulator.settings import Settings

ROOT = Path(__file__).parents[2]


def test_installing_again_changes_nothing():
    torch_npu = importlib.import_module("torch_npu")
    simulator.install()
    assert importlib.util.find_spec("torch_npu") is torch_npu.__spec__
    assert importlib.import_module("torch_npu.npu") is torch_npu.npu is torch.npu
    assert torch.accelerator.current_accelerator().type == "npu"
    assert torch.distributed.is_backend_available("hccl")


def test_the_environment_shapes_the_machine_and_exit_is_clean(run_python):
    result = run_python(
        """
        import sys, torch
        from vllm_ascend_mtp import simulator
        simulator.install()
        print(torch.npu.device_count(), torch.npu.get_device_name(), torch.npu.mem_get_info()[1])
        print("vllm" in sys.modules)
        graph, event = torch.npu.NPUGraph(), torch.npu.ExternalEvent()
        with torch.npu.graph(graph):
            event.wait()
            left_stalled = torch.ones(2, pin_memory=True).npu(non_blocking=True) + 1
        graph.replay()
        """,
        VLLM_ASCEND_MTP_SIM_DEVICES="40",
        VLLM_ASCEND_MTP_SIM_CHIP="Ascend910_9391",
        VLLM_ASCEND_MTP_SIM_MEMORY_MB="8",
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["40", "Ascend910_9391", str(8 << 20), "False"]


@pytest.mark.parametrize(("visible", "count"), [("2,3,0", 3), ("1,999,2", 1), ("", 0)])
def test_visible_devices_narrow_the_count(visible, count, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert torch.npu.device_count() == torch.accelerator.device_count() == count
    assert torch.npu.is_available() == (count > 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("DEVICES", "128"), ("MEMORY_MB", "1G"), ("STREAMS", "0"), ("CHIP", "Ascend310P3")],
)
def test_a_bad_setting_is_refused_by_name(name, value, monkeypatch):
    monkeypatch.setenv(f"VLLM_ASCEND_MTP_SIM_{name}", value)
    with pytest.raises(ValueError, match=f"VLLM_ASCEND_MTP_SIM_{name} must"):
        Settings.from_environment()


def test_the_real_torch_npu_is_refused(run_python, tmp_path):
    (tmp_path / "torch_npu.py").touch()
    program = "from vllm_ascend_mtp import simulator; simulator.install()"
    assert "beside the real torch_npu" in run_python(program, PYTHONPATH=str(tmp_path)).stderr


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets up an empty cache, and a compiler that runs a shell command on `$output`."""
    built = build.load_extension().__spec__.origin
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("BUILT", built)

    def use(command):
        script = tmp_path / "compiler.sh"
        script.write_text(f'for last; do :; done; output="${{last#-o}}"; {command}')
        monkeypatch.setenv("CXX", f"sh {script}")

    return use


@pytest.mark.usefixtures("compiler")
def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"needs a C\+\+20 compiler.*no-such-compiler"):
        build.load_extension()


def test_a_killed_build_is_redone_once_by_concurrent_users(compiler, run_python, tmp_path):
    program = "from vllm_ascend_mtp import simulator; simulator.install()"
    # The compiler's parent is the Python process that this test has just started.
    compiler('echo half > "$output"; kill -9 $PPID')
    assert run_python(program).returncode == -9
    compiler(f'echo run >> {tmp_path}/runs; cp "$BUILT" "$output"')
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run_python, [program] * 2))
    assert [result.returncode for result in results] == [0, 0]
    assert sum("Compiling the simulated NPU" in result.stderr for result in results) == 1
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_failed_or_damaged_build_says_what_is_wrong(compiler):
    compiler("echo no such header >&2; exit 1")
    with pytest.raises(RuntimeError, match="no such header"):
        build.load_extension()
    compiler('echo damaged > "$output"')
    with pytest.raises(RuntimeError, match=r"Delete .* to have it compiled again"):
        build.load_extension()


@pytest.mark.slow
def test_the_sdist_and_its_wheel_ship_the_sources(tmp_path):
    def package(kind, directory):
        program = f"from setuptools import build_meta; build_meta.build_{kind}({str(tmp_path)!r})"
        subprocess.run([sys.executable, "-c", program], cwd=directory, check=True)

    checkout = tmp_path / "checkout"
    for name in ("csrc", "vllm_ascend_mtp"):
        shutil.copytree(ROOT / name, checkout / name)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, checkout)
    package("sdist", checkout)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path / "unpacked")
    package("wheel", next((tmp_path / "unpacked").iterdir()))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {Path(name).name for name in wheel.namelist() if "/simulator/csrc/" in name}
    assert shipped == {path.name for path in (ROOT / "csrc").iterdir()}
