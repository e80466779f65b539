"""Each device's default generator."""

import torch

from vllm_ascend_mtp.simulator.npu.devices import DeviceLike, device_count, index_of


def _generator(device: DeviceLike = None) -> torch.Generator:
    return torch._C._accelerator_getDefaultGenerator(index_of(device))


def manual_seed(seed: int) -> None:
    _generator().manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(seed)


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: DeviceLike = "npu") -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "npu") -> None:
    _generator(device).set_state(new_state)
