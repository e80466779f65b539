"""When the plugin takes over, and what it says when it cannot."""

import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement

import vllm_ascend_mtp
from tests.harness.server import ROOT, SIMULATE
from vllm_ascend_mtp.config import environment
from vllm_ascend_mtp.tools.doctor import machine

pytestmark = pytest.mark.simulated


def install_metadata(folder, monkeypatch, name, version, entry_points=""):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(folder)


@pytest.fixture
def ascend_host(monkeypatch, tmp_path):
    monkeypatch.delenv(SIMULATE)
    monkeypatch.setattr(vllm_ascend_mtp, "_DRIVER_NODE", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", None)


@pytest.mark.slow
def test_without_an_npu_or_the_variable_nothing_changes():
    script = (
        "import sys, torch\n"
        "from vllm.platforms import current_platform\n"
        "assert not current_platform.is_out_of_tree()\n"
        "assert not hasattr(torch, 'npu')\n"
        "assert not {'torch_npu', 'vllm_ascend_mtp.simulator'} & set(sys.modules)\n"
    )
    env = {name: value for name, value in os.environ.items() if name != SIMULATE}
    assert subprocess.run([sys.executable, "-c", script], env=env).returncode == 0


def test_an_ascend_host_activates_the_plugin(ascend_host, monkeypatch, tmp_path):
    install_metadata(tmp_path, monkeypatch, "torch_npu", environment.TORCH_NPU_VERSION)
    assert vllm_ascend_mtp.register() == "vllm_ascend_mtp.platform.AscendPlatform"


def test_an_ascend_host_without_torch_npu_does_not_simulate(ascend_host):
    with pytest.raises(SystemExit, match=r"pip install torch-npu==2\.14\.0"):
        vllm_ascend_mtp.register()


def test_an_ascend_host_needs_the_cpu_build_of_torch(ascend_host, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(SystemExit, match=r"Install the CPU build.* torch==.* torchvision=="):
        vllm_ascend_mtp.register()


@pytest.fixture
def built_for_cuda(ascend_host, monkeypatch, tmp_path):
    """Puts a library first that fails as CUDA's builds do beside the CPU build of torch."""
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")  # So that it is restored.

    def install(library):
        (tmp_path / f"{library}.py").write_text(
            "raise OSError('Could not load this library') from OSError('libc10_cuda.so: missing')"
        )
        install_metadata(tmp_path, monkeypatch, "torch_npu", environment.TORCH_NPU_VERSION)
        monkeypatch.delitem(sys.modules, library, raising=False)

    return install


@pytest.mark.parametrize("library", ["torchvision", "torchaudio"])
def test_a_library_built_for_cuda_stops_the_server_and_the_doctor(built_for_cuda, library):
    built_for_cuda(library)
    message = f"{library}: libc10_cuda.so.*--force-reinstall --no-deps {library}==.*CPU builds"
    with pytest.raises(SystemExit, match=message) as refusal:
        vllm_ascend_mtp.register()
    (failed,) = (check for check in machine.check_software() if check.status == "failed")
    assert failed.remedy in str(refusal.value)


def test_torchcodec_built_for_cuda_is_only_the_doctors_warning(built_for_cuda):
    built_for_cuda("torchcodec")
    (check,) = (check for check in machine.check_software() if check.status != "ok")
    assert (check.name, check.status) == ("torchcodec", "warning")
    assert "--no-deps torchcodec" in check.remedy


def test_a_library_that_is_not_installed_is_no_fault(ascend_host, monkeypatch, tmp_path):
    install_metadata(tmp_path, monkeypatch, "torch_npu", environment.TORCH_NPU_VERSION)
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    assert vllm_ascend_mtp.register() is not None


def test_the_doctor_starts_before_torch_can_abort():
    script = "import sys, vllm_ascend_mtp.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("page", ["README.md", "docs/hardware.md", ".github/workflows/npu.yml"])
def test_each_install_takes_cpu_builds_that_vllm_will_not_replace(page):
    of_vllm = {each.name: each.specifier for each in map(Requirement, metadata.requires("vllm"))}
    text = (ROOT / page).read_text()
    assert text.index(" ".join(environment.CPU_BUILDS.values())) < text.index(".[npu")
    for ours in map(Requirement, environment.CPU_BUILDS.values()):
        is_pinned = str(of_vllm[ours.name]).startswith("==")
        assert ours.specifier == (of_vllm[ours.name] if is_pinned else "")


@pytest.mark.parametrize("library", ["vllm", "torch"])
def test_a_wrong_version_is_named_with_its_remedy(library, monkeypatch, tmp_path):
    install_metadata(tmp_path, monkeypatch, library, "0.9.1")
    with pytest.raises(SystemExit, match=rf"0\.9\.1 is installed. Run `pip install {library}=="):
        vllm_ascend_mtp.register()


def test_vllm_ascend_may_be_installed_but_not_active(monkeypatch, tmp_path):
    plugin = "[vllm.platform_plugins]\nascend = vllm_ascend:register\n"
    install_metadata(tmp_path, monkeypatch, "vllm_ascend", "0.35.0", plugin)
    with pytest.raises(SystemExit, match="pip uninstall vllm-ascend"):
        vllm_ascend_mtp.register()
    monkeypatch.setenv("VLLM_PLUGINS", "ascend_mtp")
    assert vllm_ascend_mtp.register() is not None


def test_the_variable_takes_only_a_yes_or_a_no(monkeypatch):
    monkeypatch.setenv(SIMULATE, "0")
    assert vllm_ascend_mtp.register() is None
    monkeypatch.setenv(SIMULATE, "maybe")
    with pytest.raises(SystemExit, match="Set it to 1"):
        vllm_ascend_mtp.register()
