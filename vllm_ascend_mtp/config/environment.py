"""Checks of what is installed beside the plugin. Each error says what to do."""

import os
from importlib import metadata

REQUIRED_VERSIONS = {"vllm": "0.35.0", "torch": "2.14.0"}
TORCH_NPU_VERSION = "2.14.0"


def check_libraries() -> None:
    for name, version in REQUIRED_VERSIONS.items():
        _require(name, version)
    allowed = os.environ.get("VLLM_PLUGINS")
    for plugin in metadata.entry_points(group="vllm.platform_plugins"):
        if plugin.module.partition(".")[0] == "vllm_ascend" and (
            allowed is None or plugin.name in allowed.split(",")
        ):
            raise RuntimeError(
                "vllm-ascend is active too, and vLLM takes one platform. "
                "Run `pip uninstall vllm-ascend`, or set VLLM_PLUGINS=ascend_mtp."
            )


def check_torch_npu() -> None:
    import torch

    if torch.version.cuda is not None:
        raise RuntimeError(
            "torch-npu aborts beside a CUDA build of torch. "
            f"Install the CPU build of torch {REQUIRED_VERSIONS['torch']} in its place."
        )
    _require("torch-npu", TORCH_NPU_VERSION)


def _require(name: str, version: str) -> None:
    try:
        found = metadata.version(name)
    except metadata.PackageNotFoundError:
        found = "none"
    if found.partition("+")[0].partition(".post")[0] != version:
        raise RuntimeError(
            f"{name} {version} is needed, but {found} is installed. "
            f"Run `pip install {name}=={version}`."
        )
