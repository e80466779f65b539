"""Checks of what is installed beside the plugin. Each error says what to do."""

import importlib
import os
from importlib import metadata

REQUIRED_VERSIONS = {"vllm": "0.35.0", "torch": "2.14.0"}
TORCH_NPU_VERSION = "2.14.0"
# The versions that vLLM requires. It imports all of these, and their default builds link against
# the CUDA build of torch.
CPU_BUILDS = {
    "torch": "torch==2.14.0",
    "torchvision": "torchvision==0.29.2",
    "torchaudio": "torchaudio==2.11.1",
    "torchcodec": "torchcodec",
}


def check_libraries() -> None:
    for name, version in REQUIRED_VERSIONS.items():
        _require(name, version)
    allowed = os.environ.get("VLLM_PLUGINS")
    for plugin in metadata.entry_points(group="vllm.platform_plugins"):
        if plugin.module.partition(".")[0] == "vllm_ascend" and (
            allowed is None or plugin.name in allowed.split(",")
        ):
            raise RuntimeError(
                "vllm-ascend is active too, and vLLM can use only one platform plugin. "
                "Run `pip uninstall vllm-ascend`, or set VLLM_PLUGINS=ascend_mtp."
            )


def check_torch_npu() -> None:
    import torch

    if torch.version.cuda is not None:
        remedy = cpu_installation(*CPU_BUILDS)
        raise RuntimeError(f"torch-npu aborts with a CUDA build of torch. {remedy}")
    _require("torch-npu", TORCH_NPU_VERSION)
    # vLLM asks for its platform before it imports these, and their own errors hide the cause.
    errors = {name: error for name in ("torchvision", "torchaudio") if (error := load_error(name))}
    if errors:
        listed = "; ".join(f"{name}: {error}" for name, error in errors.items())
        raise RuntimeError(
            "vLLM's libraries do not load with the CPU build of torch, as happens when they "
            f"were built for CUDA ({listed}). {cpu_installation(*errors)}"
        )


def load_error(library: str) -> BaseException | None:
    """Return the error from importing `library`, or None if it imports or is not installed."""
    try:
        importlib.import_module(library)
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == library):
            return error.__cause__ or error
    return None


def cpu_installation(*libraries: str) -> str:
    """The advice to install CPU builds. Without --force-reinstall, pip would keep a CUDA build."""
    wanted = " ".join(CPU_BUILDS[name] for name in libraries)
    return (
        f"Install the CPU build: `pip install --force-reinstall --no-deps {wanted}`, "
        "with the --index-url of PyTorch's CPU builds."
    )


def installation(name: str, version: str) -> str:
    source = ", on Ascend with the --index-url of PyTorch's CPU builds" if name == "torch" else ""
    return f"Run `pip install {name}=={version}`{source}."


def _require(name: str, version: str) -> None:
    try:
        found = metadata.version(name)
    except metadata.PackageNotFoundError:
        found = "none"
    if found.partition("+")[0].partition(".post")[0] != version:
        remedy = installation(name, version)
        raise RuntimeError(f"{name} {version} is needed, but {found} is installed. {remedy}")
