"""The running device: its compiled half, its settings, and whether serving has begun."""

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

from vllm_ascend_mtp.simulator.build import load_extension
from vllm_ascend_mtp.simulator.settings import Settings

Function = TypeVar("Function", bound=Callable[..., Any])


class _Reads(threading.local):
    attention_cache_bytes = 0


reads = _Reads()
# Set when warm-up is over. From then on nothing may be captured or set up.
serving = threading.Event()
# Set when this process stands for one rank of many, and the others do not exist.
alone = threading.Event()


@functools.cache
def native() -> ModuleType:
    return load_extension()


@functools.cache
def settings() -> Settings:
    return Settings.from_environment()


def inside_launch() -> bool:
    """Whether this thread is running a kernel for the device, eagerly or in a replay."""
    return native().inside_launch()


def own_time(function: Function) -> Function:
    """Charges the CPU time of each call to the simulator, and so not to the plugin."""

    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        return native().in_own_time(function, args, kwargs)

    return cast(Function, timed)
