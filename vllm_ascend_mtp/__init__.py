"""A vLLM platform plugin that serves multi-token prediction in full graphs on Ascend NPUs."""

import os
from pathlib import Path

from vllm_ascend_mtp.config import environment
from vllm_ascend_mtp.worker import probe

_SIMULATE = "VLLM_ASCEND_MTP_SIMULATE"
_DRIVER_NODE = Path("/dev/davinci_manager")


def register() -> str | None:
    """vLLM's entry point. Returns our platform on an Ascend host, or if simulation is requested."""
    try:
        if _simulation_requested():
            environment.check_libraries()
            _start_simulator()
        elif _DRIVER_NODE.exists():
            environment.check_libraries()
            environment.check_torch_npu()
        else:
            return None
    except Exception as error:
        # vLLM would log an Exception from here and carry on with another platform.
        raise SystemExit(f"vllm-ascend-mtp: {error}") from error
    return "vllm_ascend_mtp.platform.AscendPlatform"


def _simulation_requested() -> bool:
    value = os.environ.get(_SIMULATE, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{_SIMULATE} is {value!r}. Set it to 1 to simulate an NPU, or unset it.")
    return value in ("1", "true")


def _start_simulator() -> None:
    from vllm import envs
    from vllm.logger import init_logger

    from vllm_ascend_mtp import simulator

    if probe.attached is not None:
        return
    simulator.install()
    probe.attached = simulator.Probe()
    for name, value in os.environ.items():
        if name.startswith("VLLM_ASCEND_MTP_SIM"):  # Otherwise vLLM warns that they are unknown.
            envs.environment_variables[name] = value.__str__
    init_logger("vllm.ascend_mtp").warning(
        "%s is set: the NPU is simulated on the CPU, and no speed seen here is a hardware figure.",
        _SIMULATE,
    )
