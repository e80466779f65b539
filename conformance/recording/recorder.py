"""Notes each call of the simulator's vendor names as it was spelt, and each launched operator."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from conformance.records import Writer, describe
from vllm_ascend_mtp import simulator
from vllm_ascend_mtp.simulator import traits
from vllm_ascend_mtp.simulator.hccl.backend import ProcessGroupHCCL

Function = Callable[..., Any]

_HCCL = "torch_npu._C._distributed_c10d.ProcessGroupHCCL"


def start() -> Writer:
    """Call this before the first launch, and before any module binds a vendor name."""
    writer = Writer(Path(os.environ["CONFORMANCE_RECORDS"]))
    _watch_launches(writer)
    simulator.install()
    _watch_module(writer, sys.modules["torch_npu"], "torch_npu")
    _watch_module(writer, sys.modules["torch_npu.npu"], "torch.npu")
    _watch_methods(writer, sys.modules["torch_npu.profiler"].profile, "torch_npu.profiler.profile")
    method = "get_hccl_comm_name"
    watched = _watched(writer, getattr(ProcessGroupHCCL, method), f"{_HCCL}.{method}")
    setattr(ProcessGroupHCCL, method, watched)
    return writer


def _watch_launches(writer: Writer) -> None:
    """The device asks for an operator's traits at its first launch, even one that it refuses."""
    traits_of = traits.traits_of

    def noting(qualified_name: str, overload: str) -> traits.Traits:
        writer.add("launch", f"{qualified_name}.{overload}".rstrip("."))
        return traits_of(qualified_name, overload)

    traits.traits_of = noting


def _watch_module(writer: Writer, module: ModuleType, prefix: str) -> None:
    for name, member in list(vars(module).items()):
        if inspect.isclass(member):
            _watch_methods(writer, member, f"{prefix}.{name}")
        elif callable(member) and not name.startswith("__"):
            watched = _watched(writer, member, f"{prefix}.{name}")
            if prefix == "torch_npu" and hasattr(torch.ops.npu, name):
                for overload in getattr(torch.ops.npu, name).overloads():
                    path = f"{prefix}.{name}.{overload}"
                    setattr(watched, overload, _watched(writer, getattr(member, overload), path))
            setattr(module, name, watched)


def _watch_methods(writer: Writer, owner: type, prefix: str) -> None:
    for name, method in inspect.getmembers(owner, inspect.isroutine):
        if not name.startswith("_"):
            setattr(owner, name, _watched(writer, method, f"{prefix}.{name}"))


def _watched(writer: Writer, function: Function, name: str) -> Function:
    @functools.wraps(function, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_the_simulator(sys._getframe(1).f_globals):
            return function(*args, **kwargs)
        call = {"args": describe(args), "kwargs": {k: describe(v) for k, v in kwargs.items()}}
        try:
            result = function(*args, **kwargs)
            if name.startswith("torch_npu."):
                call["result"] = describe(result)
            return result
        finally:
            writer.add("call", name, **call)

    return watched


def _is_the_simulator(caller: dict[str, Any]) -> bool:
    return caller.get("__name__", "").startswith(simulator.__name__)
