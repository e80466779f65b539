"""Tensors that a checkpoint holds and the model does not load."""

import re
from collections.abc import Iterable, Mapping

import torch

from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.quantization.checkpoint import Checkpoint
from vllm_ascend_mtp.quantization.stored import SCALE_NAMES, Stored

_WITHOUT_EFFECT = re.compile(
    r"""
    \.(kv_cache_|fa3?_[qkv]\.)(scale|offset)$  # for a quantized cache
    | \.indexer\.  # a turn of both queries and keys, or of a layer that reuses a selection
    | \.rotary_emb\. | ^lm_head\.weight$ | ^rot\.weight$
    """,
    re.VERBOSE,
)


def refuse_strays(
    checkpoint: Checkpoint, names: Iterable[str], loaded: Mapping[str, Stored]
) -> None:
    """Refuse unknown tensors.

    Some algorithms add an operation, and skipping it gives wrong text.
    """
    for name in names:
        if name not in loaded and not _is_idle(checkpoint, name, loaded):
            refuse(
                f"the checkpoint's tensor {name} has no place in this model",
                "Quantize without online rotations, and without smoothing that adds a bias or an "
                "operation",
            )


def _is_idle(checkpoint: Checkpoint, name: str, loaded: Mapping[str, Stored]) -> bool:
    if _WITHOUT_EFFECT.search(name):
        return True
    layer, _, part = name.rpartition(".")
    if layer.endswith(".module"):  # `--mindie_format` writes each smoothed norm a second time.
        first = f"{layer.removesuffix('.module')}.{part}"
        return first in checkpoint and torch.equal(checkpoint.read(name), checkpoint.read(first))
    if (stored := loaded.get(f"{layer}.weight")) is None:
        return False
    if part == "bias":
        return stored.need.has_bias or not checkpoint.read(name).any()
    return part in SCALE_NAMES
