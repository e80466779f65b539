"""Records what vLLM's loaders write into a meta model, to replay it layer by layer."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from typing_extensions import override

aten = torch.ops.aten


def storage_of(tensor: Tensor) -> int:
    """A key that views share. Meta tensors have no address."""
    return tensor.untyped_storage()._cdata


def view_like(meta: Tensor, memory: Tensor) -> Tensor:
    return memory.as_strided(meta.shape, meta.stride(), meta.storage_offset())


class Write(NamedTuple):
    target: Tensor
    source: Tensor | float
    """Mostly a view of a mapped file, which is read only when the write is done."""

    def do(self, memory: Tensor) -> None:
        target, source = view_like(self.target, memory), self.source
        if not isinstance(source, Tensor):
            target.fill_(source)
        else:
            target.copy_(view_like(source, memory) if source.is_meta else source)


class Writes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.by_storage = defaultdict[int, list[Write]](list)

    @override
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten._to_copy.default and kwargs.get("device") == torch.device("meta"):
            kwargs = kwargs | {"device": args[0].device}  # Or the values would be lost.
        if not (op._schema.is_mutable and isinstance(args[0], Tensor) and args[0].is_meta):
            return op(*args, **kwargs)
        if op not in (aten.copy_.default, aten.fill_.Scalar, aten.zero_.default):
            if storage_of(args[0]) not in self.by_storage:
                return args[0]  # A new layer's first values, which will be overwritten.
            raise NotImplementedError(f"this model's loader modifies a weight in place with {op}")
        target, source = args[0], args[1] if len(args) > 1 else 0
        if isinstance(source, Tensor):
            source.expand(target.shape)  # Raises, as the copy would.
            if source.is_meta and storage_of(source) != storage_of(target):
                raise NotImplementedError("this model's loader derives one weight from another")
        self.by_storage[storage_of(target)].append(Write(target, source))
        return target

    def cover(self, parameter: Tensor) -> bool:
        """Whether all of it is written.

        vLLM's check would miss one expert, or half a fused layer.
        """
        targets = (write.target for write in self.by_storage.get(storage_of(parameter), ()))
        places = {(each.storage_offset(), each.shape): each.nbytes for each in targets}
        return sum(places.values()) >= parameter.untyped_storage().nbytes()
