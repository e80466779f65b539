"""Installs the simulator under the module names of torch_npu and torchair."""

import importlib.machinery
import importlib.util
import os
import sys
import threading
from types import ModuleType
from typing import Any, NoReturn

import torch

from vllm_ascend_mtp.simulator import hccl, npu, operators, profiler, runtime, torchair, traits

_SIMULATED_VERSION = "2.14.0"

_installing = threading.Lock()


def install() -> None:
    """Add the `npu` device, `torch.npu`, `torch_npu`, `torchair` and the `hccl` backend, once."""
    with _installing:
        if getattr(torch, "npu", None) is npu:
            return
        _refuse_another_backend()
        _start_device()
        _publish_torch_npu()
        _publish_torchair()
        _print_from_the_host()
        hccl.register()


def _refuse_another_backend() -> None:
    if "torch_npu" in sys.modules or importlib.util.find_spec("torch_npu") is not None:
        raise RuntimeError(
            "The NPU simulator cannot run beside the real torch_npu, which is installed here. "
            "Unset VLLM_ASCEND_MTP_SIMULATE to use the hardware, or simulate in an environment "
            "without torch-npu."
        )
    backend = torch._C._get_privateuse1_backend_name()
    if backend != "privateuseone":
        raise RuntimeError(
            f"The NPU simulator needs PyTorch's PrivateUse1 backend, but '{backend}' has "
            "already registered it. Simulate in an environment without that package."
        )


def _start_device() -> None:
    settings, native = runtime.settings(), runtime.native()
    # The CPU's matmuls would keep a plan for each of 1,024 shapes, which comes to a gigabyte.
    for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(name, "64")
    torch.utils.rename_privateuse1_backend("npu")
    native.start(
        settings.devices,
        settings.memory_bytes,
        settings.streams,
        traits.launched_aten_operators(),
        traits.VIEWS,
    )
    if settings.late_seed:
        native.run_late(settings.late_seed)
    torch._register_device_module("npu", npu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    # torch.accelerator skips its work on a device that has never held a tensor.
    torch.empty(0, device="npu")


def _publish_torch_npu() -> None:
    _publish(
        "torch_npu",
        __version__=_SIMULATED_VERSION,
        npu=npu,
        profiler=profiler,
        npu_fusion_attention=_refuse_training_attention,
        _C=_publish("torch_npu._C", _weak_ref_tensor=torch.ops.npu_simulator.weak_alias),
        **operators.register(),
    )
    sys.modules["torch_npu.npu"] = npu
    sys.modules["torch_npu.profiler"] = profiler
    vars(npu)["utils"] = _publish("torch_npu.npu.utils", get_cann_version=_get_cann_version)


def _get_cann_version(module: str = "CANN") -> str:
    return "simulated"


def _publish_torchair() -> None:
    torchair.ops.define()
    sys.modules["torchair"] = torchair
    sys.modules["torchair.ops"] = torchair.ops
    sys.modules["torchair.inference"] = torchair.inference


def _refuse_training_attention(*args: Any, **kwargs: Any) -> NoReturn:
    """`transformers` imports this name wherever it finds an NPU."""
    raise NotImplementedError("npu_fusion_attention is not simulated.")


def _publish(name: str, **members: Any) -> ModuleType:
    spec = importlib.machinery.ModuleSpec(name, loader=None, is_package=True)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(members)
    return module


def _print_from_the_host() -> None:
    """PyTorch formats a tensor in float64 on its own device, which an NPU cannot do."""
    format_values = torch._tensor_str._tensor_str

    def format_on_host(self: torch.Tensor, indent: int) -> str:
        return format_values(self.cpu() if self.device.type == "npu" else self, indent)

    torch._tensor_str._tensor_str = format_on_host
