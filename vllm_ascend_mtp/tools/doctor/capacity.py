"""Whether the driver holds as many graphs as a server captures. Older ones run out of streams."""

from functools import partial

import torch

from vllm_ascend_mtp.graphs.acl import AclGraphs
from vllm_ascend_mtp.tools.doctor.report import Result, summarise

# Well above what the default batch sizes need, at a few graphs a size.
GRAPHS = 128
NAME = f"{GRAPHS} graphs at once"


@torch.inference_mode()
def check_capacity() -> Result:
    remedy = "Upgrade the driver, or list fewer sizes in --cudagraph-capture-sizes."
    names, graphs = [str(number) for number in range(GRAPHS)], AclGraphs()
    try:
        total = torch.zeros(1, dtype=torch.int32, device="npu")
        for name in names:
            graphs.capture(name, partial(_count, total))
        for name in names:
            graphs.replay(name)
        ran = int(total.item())
    except Exception as error:
        held = sum(name in graphs for name in names)
        return Result(NAME, "failed", f"after {held}: {summarise(error)}", remedy)
    if ran != GRAPHS:
        return Result(NAME, "failed", f"{ran} of {GRAPHS} replays took effect", remedy)
    return Result(NAME, "ok", "captured and replayed")


def _count(total: torch.Tensor) -> None:
    total.add_(1)
