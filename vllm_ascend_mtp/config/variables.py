"""Checks environment variables at start-up, and gives some of them defaults.

Each worker sets its own defaults. If the launcher set them, they would override the values that a
user has set on a Ray node.
"""

import os
from functools import partial

from vllm_ascend_mtp.config.refusals import refuse

# torch-npu takes its allocator's options from either, and stops if both are set.
_ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
# torch-npu refuses the last two beside expandable segments.
_SEGMENT_OPTIONS = "expandable_segments", "max_split_size_mb", "garbage_collection_threshold"
_TRANSFER_TIMEOUT = "ASCEND_TRANSFER_TIMEOUT"
_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
_WHOLE_NUMBERS = "HCCL_BUFFSIZE", "HCCL_RDMA_TIMEOUT", "HCCL_RDMA_RETRY_CNT", _TRANSFER_TIMEOUT
# torch-npu refuses to capture a graph with the first setting. The others synchronize after each
# operator or each free, which is not allowed during capture.
_AGAINST_CAPTURE = {
    "TASK_QUEUE_ENABLE": "2",
    "ASCEND_LAUNCH_BLOCKING": "1",
    "PYTORCH_NO_NPU_MEMORY_CACHING": "1",
}


def check_numbers() -> None:
    """Check numeric variables now.

    A worker would fail on them late, without naming the variable.
    """
    from vllm import envs

    for name in _WHOLE_NUMBERS:
        if (text := os.environ.get(name)) and not text.strip().isdecimal():
            refuse(f"{name} is {text!r}", "Give it a whole number, or unset it")
    devices = os.environ.get(_DEVICES)
    if devices and not all(each.strip().isdecimal() for each in devices.strip(", ").split(",")):
        refuse(f"{_DEVICES} is {devices!r}", "List the NPUs' numbers, like 0,1,2,3")
    for name in sorted(os.environ.keys() & envs.environment_variables.keys()):
        try:
            envs.environment_variables[name]()
        except ValueError as error:
            refuse(f"vLLM cannot read {name} ({error})", "Correct it, or unset it")


def expand_segments() -> None:
    """Turn on expandable segments, since varying prompt lengths fragment fixed ones.

    This must run before the first allocation on the device.
    """
    name = next((name for name in _ALLOCATOR if name in os.environ), _ALLOCATOR[0])
    options = _options(name)
    if not any(option.startswith(_SEGMENT_OPTIONS) for option in options):
        os.environ[name] = ",".join([*options, "expandable_segments:True"])


def extend_transfer_timeout() -> None:
    """Raise Mooncake's timeout, which by default expires while the NIC is still retransmitting."""
    if not os.environ.get(_TRANSFER_TIMEOUT):
        attempt_ms = 0.004096 * 2 ** int(os.environ.get("HCCL_RDMA_TIMEOUT") or 20)
        attempts = int(os.environ.get("HCCL_RDMA_RETRY_CNT") or 7)
        os.environ[_TRANSFER_TIMEOUT] = str(int(attempt_ms * attempts) + 3000)


def forward_to_ray() -> None:
    """Register these variables, since vLLM passes only those that it knows to Ray's engines."""
    from vllm import envs

    for name in (*_ALLOCATOR, _TRANSFER_TIMEOUT, *_AGAINST_CAPTURE):
        if name in os.environ:
            envs.environment_variables.setdefault(name, partial(os.getenv, name))


def capture_obstacles() -> list[str]:
    pinned = "pin_memory_expandable_segments:True"
    return [
        f"{name}={value}"
        for name, value in _AGAINST_CAPTURE.items()
        if os.environ.get(name, "").strip() == value
    ] + [f"{pinned} in {name}" for name in _ALLOCATOR if pinned in _options(name)]


def check_capture() -> None:
    if obstacles := capture_obstacles():
        refuse(
            f"no graph can be captured with {' or '.join(obstacles)}",
            "Remove that from the environment, or pass --enforce-eager",
        )


def _options(variable: str) -> list[str]:
    return [each for each in os.environ.get(variable, "").replace(" ", "").split(",") if each]
