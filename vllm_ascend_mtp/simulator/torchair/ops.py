"""`torchair.ops`: fused attention that takes its lengths from the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import INT64, Contract

_NAME = "npu_fused_infer_attention_score_v2"
_CHECK = Contract(f"air::{_NAME}", f"torchair/ops/_{_NAME}.py", shapes_only=False)


def npu_fused_infer_attention_score_v2(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    if not torch.compiler.is_compiling():
        raise _CHECK.error("it runs only in a compiled graph, never eagerly")
    return torch.ops.air.npu_fused_infer_attention_score_v2(*args, **kwargs)


@functools.cache
def define() -> torch.library.Library:
    """The host-list operator's schema and rules, with tensors in place of the lists."""
    schema = str(getattr(torch.ops.npu, _NAME).default._schema)
    library = torch.library.Library("air", "FRAGMENT")
    library.define(schema.removeprefix("npu::").replace("SymInt[]?", "Tensor?"))
    library.impl(_NAME, functools.partial(_attend, Tensor.tolist), "CPU")
    library.impl(_NAME, functools.partial(_attend, None), "Meta")
    return library


def _attend(
    read: Callable[[Tensor], list[int]] | None, query: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    packed = "T" in kwargs.get("input_layout", "")
    _CHECK.simulated("a packed layout with device lengths", packed, (False,))
    for name in ("actual_seq_qlen", "actual_seq_kvlen"):
        if (lengths := kwargs.get(name)) is not None:
            _CHECK.tensor(name, lengths, INT64, (len(query),))
            kwargs[name] = read(lengths) if read else [1]
    return getattr(torch.ops.npu, _NAME)(query, *args, **kwargs)
