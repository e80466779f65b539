"""What the device needs to know about each operator. It asks once, at the first launch."""

import re
from dataclasses import dataclass

import torch

from vllm_ascend_mtp.simulator.missing_kernels import lacks_kernel

# These only change a tensor's shape or storage.
VIEWS = (
    "_reshape_alias",
    "as_strided",
    "is_set_to",
    "resize_",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "set_.source_Tensor",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
)
_ALLOCATIONS = ("empty.memory_format", "empty_strided")
# PyTorch would split these into several launches; the NPU has one kernel for each.
_UNSPLIT = (
    "constant_pad_nd",
    "convolution",
    "copy_",
    "embedding",
    "index_put",
    "logsumexp",
    "mv",
    "repeat",
    "stack",
)
_INDEXING = ("index", "index_put", "_index_put_impl_")
_ATEN_MATMULS = ("mm", "bmm", "mv", "addmm", "addmv", "addbmm", "baddbmm", "_addmm_activation")
_NPU_MODEL_WORK = re.compile("attention|matmul|norm|mla_prolog|delta_rule")
_HOST_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class Traits:
    aten: bool
    lacks_kernel: bool
    reads_on_host: bool
    model_work: bool
    product: bool
    needs_verdict: bool
    collective: bool
    in_place: bool
    copy: bool
    indexing: bool
    size_argument: int
    generator_argument: int


def launched_aten_operators() -> list[str]:
    """Named one by one, because PyTorch prefers its own decompositions to a backend's fallback."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with_cpu_kernel = {
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and has_kernel(name, "CPU")
    }
    return sorted(with_cpu_kernel.union(_UNSPLIT).difference(VIEWS, _ALLOCATIONS))


def traits_of(qualified_name: str, overload: str) -> Traits:
    namespace, name = qualified_name.split("::")
    operator = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    schema = operator._schema
    positions = {argument.name: i for i, argument in enumerate(schema.arguments)}
    aten = namespace == "aten"
    # Whether indexing waits depends on the indices, so the device decides that call by call.
    indexing = aten and name in _INDEXING
    model_work = name in _ATEN_MATMULS if aten else bool(_NPU_MODEL_WORK.search(name))
    return Traits(
        aten=aten,
        lacks_kernel=aten and lacks_kernel(name, overload),
        reads_on_host=not indexing and not _HOST_READ_TAGS.isdisjoint(operator.tags),
        model_work=model_work,
        product=aten and name.rstrip("_") in (*_ATEN_MATMULS, "convolution"),
        needs_verdict=aten or name.startswith("npu_scatter_nd_update"),
        # Any operator that takes a communicator's name, as its first string.
        collective="communicator" in positions or "group_ep" in positions,
        in_place=aten and torch.Tag.inplace in operator.tags,
        copy=qualified_name == "aten::copy_",
        indexing=indexing,
        size_argument=positions.get("output_size", -1),
        generator_argument=positions.get("generator", -1),
    )
