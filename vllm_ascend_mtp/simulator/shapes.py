"""Running on shapes alone: contracts are checked and memory is counted, but nothing is stored."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vllm_ascend_mtp.simulator import rules, runtime

Observer = Callable[[str, str, list[Any], list[Any]], None]
"""Takes an operator's qualified name and overload, and host views of its arguments and results."""
Listener = Callable[[str, int, int], None]
"""Takes an entry of `csrc/journal.h`: its name, the running lane and its mark."""


def keep_shapes_only(memory_bytes: int) -> list[rules.ContractError]:
    """Drop tensor values for the rest of the process. Returns the list that collects errors."""
    runtime.native().keep_shapes_only(memory_bytes)
    rules.collected = []
    return rules.collected


@contextmanager
def observed_by(observer: Observer, listener: Listener | None = None) -> Iterator[None]:
    """Call `observer` for each operator that the device runs, eagerly or in a replay."""
    torch.accelerator.synchronize()
    runtime.native().set_observer(observer)
    runtime.native().set_listener(listener)
    try:
        yield
        runtime.native().finish_queued_work()
    finally:
        runtime.native().set_observer(None)
        runtime.native().set_listener(None)


def graph_streams() -> tuple[int, int]:
    """How many streams the live graphs hold, and how many the device has."""
    return runtime.native().streams_held_by_graphs(), runtime.settings().streams
