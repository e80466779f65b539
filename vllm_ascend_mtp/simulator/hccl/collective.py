"""The one device operator behind every collective: an exchange, then perhaps a reduction."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.hccl.communicator import find_communicator

REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SUM": lambda parts: parts.sum(0),
    "AVG": lambda parts: parts.sum(0) / len(parts),
    "PRODUCT": lambda parts: parts.prod(0),
    "MIN": lambda parts: parts.amin(0),
    "MAX": lambda parts: parts.amax(0),
}

_SCHEMA = (
    "collective(str communicator, str call, Tensor[] sent, int[] targets, Tensor(a!)[] filled, "
    "int[] sources, str? reduction) -> ()"
)


@functools.cache
def define() -> torch.library.Library:
    library = torch.library.Library("npu_simulator", "FRAGMENT")
    library.define(_SCHEMA)
    library.impl("collective", _run, "CPU")
    library.impl("collective", lambda *arguments: None, "Meta")
    return library


def _run(
    communicator: str,
    call: str,
    sent: list[Tensor],
    targets: list[int],
    filled: list[Tensor],
    sources: list[int],
    reduction: str | None,
) -> None:
    """With a reduction, the sources' tensors are reduced into the single tensor in `filled`."""
    exchange = find_communicator(communicator).exchange
    outgoing = dict(zip(targets, sent, strict=True))
    if reduction is None or not filled:
        exchange(call, outgoing, dict(zip(sources, filled, strict=True)))
        return
    (result,) = filled
    parts = result.new_empty((len(sources), *result.shape))
    exchange(call, outgoing, dict(zip(sources, parts.unbind(), strict=True)))
    # Every rank reduces the same parts in the same order, so all get the same bits.
    result.copy_(REDUCTIONS[reduction](parts))
