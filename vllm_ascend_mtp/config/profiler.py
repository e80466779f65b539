"""The parts of `--profiler-config` that cannot apply to an NPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_ascend_mtp.config.refusals import refuse

if TYPE_CHECKING:
    from vllm.config import ProfilerConfig

ACTIVITIES = ("CPU", "PrivateUse1")
"""PyTorch knows an NPU by the second name."""


def check_profiler(config: ProfilerConfig) -> None:
    if config.profiler is None:
        return
    if config.profiler != "torch":
        refuse(
            f"the {config.profiler!r} profiler traces only NVIDIA's GPUs",
            'Use "profiler": "torch" with "torch_profiler_dir" in --profiler-config',
        )
    for activity in config.torch_profiler_activities or ():
        if activity not in ACTIVITIES:
            refuse(
                f"an NPU has no {activity} activity to profile",
                'In torch_profiler_activities use "PrivateUse1" for the NPU, and "CPU"',
            )
    if "://" in config.torch_profiler_dir:
        refuse(
            f"torch_npu's profiler cannot write to {config.torch_profiler_dir}",
            "Set torch_profiler_dir to a local folder",
        )
