"""Work on a second stream."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch
import torch_npu

Aside = TypeVar("Aside")
Main = TypeVar("Main")


def side_by_side(aside: Callable[[], Aside], main: Callable[[], Main]) -> tuple[Aside, Main]:
    """Runs `aside` on a second stream in an ACL graph. Run eagerly, that would gain nothing.

    The inputs of `aside` stay alive until the streams have joined. The memory of its result can be
    reused only on the second stream, and so not before the next fork.
    """
    if torch.compiler.is_compiling() or not torch_npu.npu.is_current_stream_capturing():
        return aside(), main()
    first = torch_npu.npu.current_stream()
    second = second_stream(first)
    second.wait_stream(first)
    with torch_npu.npu.stream(second):
        beside = aside()
    results = beside, main()
    first.wait_stream(second)
    return results


@cache
def second_stream(first: torch_npu.npu.Stream) -> torch_npu.npu.Stream:
    """One per main stream.

    Otherwise a fork from another stream could overwrite an unread result.
    """
    return torch_npu.npu.Stream()
