"""Choosing a device, and asking what it is."""

from dataclasses import dataclass

import torch

from vllm_ascend_mtp.simulator import runtime

DeviceLike = torch.device | str | int | None


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int


class Config:
    """`torch.npu.config`. Every tensor keeps the plain layout, whatever is allowed."""

    allow_internal_format = False


config = Config()


def device_count() -> int:
    return runtime.native().device_count()


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return True


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    """`torch.manual_seed` needs this to seed the device. Simulated memory survives a fork."""
    return False


def current_device() -> int:
    return torch.accelerator.current_device_index()


def index_of(device: DeviceLike) -> int:
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise ValueError(f"Expected an npu device, got {device}.")
        device = device.index
    if device is None:
        return current_device()
    if not 0 <= device < device_count():
        raise ValueError(
            f"There is no npu:{device}: the simulator shows {device_count()} devices. "
            "See VLLM_ASCEND_MTP_SIM_DEVICES and ASCEND_RT_VISIBLE_DEVICES."
        )
    return device


def set_device(device: DeviceLike) -> None:
    torch.accelerator.set_device_index(index_of(device))


class device(torch.accelerator.device_index):
    def __init__(self, device: DeviceLike) -> None:
        super().__init__(index_of(device))


def synchronize(device: DeviceLike = None) -> None:
    torch.accelerator.synchronize(index_of(device))


def get_device_properties(device_name: DeviceLike = None) -> DeviceProperties:
    _, total_memory = torch.accelerator.get_memory_info(index_of(device_name))
    return DeviceProperties(runtime.settings().chip, total_memory)


def get_device_name(device_name: DeviceLike = None) -> str:
    return get_device_properties(device_name).name
