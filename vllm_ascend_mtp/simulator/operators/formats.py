"""The NZ format. Its tiles are not laid out: the simulator only remembers which memory has it."""

import weakref

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import HALF, Contract
from vllm_ascend_mtp.simulator.operators.registry import operator, page

ND, NZ = 2, 29
_SOURCE = f"ops-math, aclnn_npu_format_cast.cpp, and {page('npu_format_cast')}"
_CAST = Contract("npu_format_cast", _SOURCE, shapes_only=False)
_ALLOCATION_SOURCE = "torch_npu/csrc/aten/common/TensorFactories.cpp"

# The shape of each NZ tensor. The key is its storage address, which a kernel's host view shares.
_tiled: dict[int, torch.Size] = {}


def is_nz(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.untyped_storage().data_ptr() in _tiled


def require_nz(check: Contract, name: str, tensor: Tensor) -> None:
    """A meta tensor has no storage, so its format cannot be checked."""
    if not tensor.is_meta:
        check.require(is_nz(tensor), "{} must be in the NZ format, got ND", name)
        allow_nz(check, name, tensor)


def require_nd(check: Contract, name: str, tensor: Tensor) -> None:
    check.require(not is_nz(tensor), "{} must be in the ND format, got NZ", name)


def allow_nz(check: Contract, name: str, tensor: Tensor) -> None:
    """The tiling depends on the shape that was cast, so any other view of it is invalid."""
    if is_nz(tensor):
        shape = _tiled[tensor.untyped_storage().data_ptr()]
        check.require(
            tensor.shape == shape and tensor.is_contiguous(),
            "{} must be the whole NZ tensor of shape {}, got a view of shape {} and strides {}",
            name,
            list(shape),
            list(tensor.shape),
            tensor.stride(),
            source=_CAST.source,
        )


@operator(
    "npu_format_cast(Tensor input, int acl_format, *, int? customize_dtype=None,"
    " int? input_dtype=None) -> Tensor"
)
def format_cast(check: Contract, input: Tensor, acl_format: int) -> Tensor:
    check.simulated("acl_format", acl_format, (ND, NZ))
    if acl_format == NZ:
        check.tensor("input", input, (*HALF, torch.int8), contiguous=True, nonempty=True)
        check.between("the rank of input", input.dim(), 2, 6)
    return input.clone()


@operator("get_npu_format(Tensor input) -> int", source=_CAST.source)
def get_format(check: Contract, input: Tensor) -> int:
    return NZ if is_nz(input) else ND


def _cast_on_device(input: Tensor, acl_format: int, **packing: int | None) -> Tensor:
    """Runs in place of a launch, because a launched kernel does not know its result's address."""
    npu = torch.get_device_module("npu")
    _CAST.simulated("a packed dtype", any(packing.values()), (False,))
    _CAST.require(not npu.is_current_stream_capturing(), "a format cast cannot be captured")
    _CAST.require(
        input.nbytes == input.untyped_storage().nbytes(),
        "input must not be part of a larger tensor, all of which would be cast",
    )
    _CAST.require(
        acl_format != NZ or npu.config.allow_internal_format,
        "without torch.npu.config.allow_internal_format = True the result would stay ND",
        source=_ALLOCATION_SOURCE,
    )
    allow_nz(_CAST, "input", input)
    result = format_cast(_CAST, input, acl_format)
    if acl_format == NZ:
        storage = result.untyped_storage()
        _tiled[storage.data_ptr()] = result.shape
        weakref.finalize(storage, _tiled.pop, storage.data_ptr(), None)
    return result


_library = torch.library.Library("npu", "IMPL")
_library.impl("npu_format_cast", _cast_on_device, "PrivateUse1")
_library.impl("get_npu_format", lambda input: get_format(_CAST, input), "PrivateUse1")
