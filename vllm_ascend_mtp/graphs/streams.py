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
    """In an ACL graph `aside` takes a second stream. Launched one by one, it would gain nothing.

    What `aside` reads lives until the streams have joined. The memory of its result is reused only
    on its own stream, hence after the next fork.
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
    """One for each, or a fork from another stream could reuse a result that is not yet read."""
    return torch_npu.npu.Stream()
