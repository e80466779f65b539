"""The running device: its compiled half, its settings, and whether serving has begun."""

import functools
import threading
from types import ModuleType

from vllm_ascend_mtp.simulator.build import load_extension
from vllm_ascend_mtp.simulator.settings import Settings

# Set when warm-up is over. From then on nothing may be captured or set up.
serving = threading.Event()


@functools.cache
def native() -> ModuleType:
    return load_extension()


@functools.cache
def settings() -> Settings:
    return Settings.from_environment()


def inside_launch() -> bool:
    """Whether this thread is running a kernel for the device, eagerly or in a replay."""
    return native().inside_launch()
