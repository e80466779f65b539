"""What is installed and plugged in. This has to work where torch_npu does not even import."""

import os
import re
from collections.abc import Iterator
from importlib import metadata

import vllm_ascend_mtp
from vllm_ascend_mtp.config import environment, variables
from vllm_ascend_mtp.tools.doctor.report import Result, summarise
from vllm_ascend_mtp.worker import probe

# The release that torch-npu 2.14.0's own README installs.
CANN_VERSION = "9.1.0"
# The first that can update a task in a graph.
DRIVER_VERSION = "25.0"
_CHIPS = ("Ascend910B", "Ascend910_93")
_SET_ENV = "Install CANN, and run `source /usr/local/Ascend/cann/set_env.sh` in this shell."


def is_simulated() -> bool:
    return probe.attached is not None


def check_software() -> Iterator[Result]:
    # Otherwise `import torch` loads torch_npu, and fails or aborts where that would.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    activation = _activate()
    for name, wanted in environment.REQUIRED_VERSIONS.items():
        yield _package(name, wanted)
    if is_simulated():
        yield Result("torch-npu", "ok", "simulated")
    else:
        yield _package("torch-npu", environment.TORCH_NPU_VERSION)
    yield activation
    if activation.status == "ok" and (error := environment.load_error("torchcodec")):
        detail = f"does not load, so vLLM decodes images with Pillow: {summarise(error)}"
        yield Result("torchcodec", "warning", detail, environment.cpu_installation("torchcodec"))


def check_device() -> Iterator[Result]:
    variables.expand_segments()
    try:
        import torch_npu
    except Exception as error:
        yield Result("import torch_npu", "failed", summarise(error), _SET_ENV)
        return
    yield _chip()
    for name, wanted in (("driver", DRIVER_VERSION), ("CANN", CANN_VERSION)):
        if is_simulated():
            yield Result(name, "skipped", "the simulator has none")
        else:
            found = torch_npu.npu.utils.get_cann_version(name.upper())
            yield check_release(name, found, wanted)
    yield _capture_settings()


def check_release(name: str, found: str, wanted: str) -> Result:
    """Only a warning, since the operator checks show whether it matters."""
    if _numbers(found) >= _numbers(wanted):
        return Result(name, "ok", found)
    remedy = f"Install {name} {wanted} or later if an operator check fails."
    return Result(name, "warning", found or "version unknown", remedy)


def _numbers(version: str) -> list[int]:
    """Huawei numbers a first release RC1, so 25.0.RC1 counts as 25.0.0."""
    return [int(part) for part in re.findall(r"\d+", re.sub(r"(?i)rc\d+", "0", version))]


def _activate() -> Result:
    try:
        if vllm_ascend_mtp.register() is not None:
            return Result("plugin", "ok", "vLLM will choose it")
    except SystemExit as refusal:
        return Result("plugin", "failed", "refuses to start", str(refusal.__cause__))
    return Result(
        "plugin",
        "failed",
        "no Ascend driver: /dev/davinci_manager is missing",
        "Install the driver, or pass its devices into this container. "
        "To try the plugin without an NPU, set VLLM_ASCEND_MTP_SIMULATE=1.",
    )


def _package(name: str, wanted: str) -> Result:
    try:
        found = metadata.version(name)
    except metadata.PackageNotFoundError:
        found = "not installed"
    if re.match(rf"{re.escape(wanted)}($|\+|\.post)", found):
        return Result(name, "ok", found)
    return Result(name, "failed", found, environment.installation(name, wanted))


def _chip() -> Result:
    import torch_npu

    remedy = (
        "See that `npu-smi info` lists the NPU, that this user may open /dev/davinci*, "
        "and that ASCEND_RT_VISIBLE_DEVICES names it."
    )
    try:
        if not (count := torch_npu.npu.device_count()):
            return Result("chip", "failed", "no NPU is visible", remedy)
        chip = torch_npu.npu.get_device_name(0)
        free, total = torch_npu.npu.mem_get_info()
    except Exception as error:
        return Result("chip", "failed", summarise(error), remedy)
    detail = f"{count} x {chip}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free on the first"
    if is_simulated():
        remedy = "These results say nothing about an NPU. Unset VLLM_ASCEND_MTP_SIMULATE on one."
        return Result("chip", "warning", f"SIMULATED {detail}", remedy)
    if not chip.startswith(_CHIPS):
        return Result("chip", "warning", detail, "The plugin is written for Atlas A2 and A3 only.")
    return Result("chip", "ok", detail)


def _capture_settings() -> Result:
    if obstacles := variables.capture_obstacles():
        remedy = f"Remove {' and '.join(obstacles)} from the environment."
        return Result("environment", "failed", "no graph can be captured", remedy)
    return Result("environment", "ok", "graphs can be captured")
