"""Streams and events."""

from typing import Any, Self

import torch

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.npu.devices import DeviceLike, current_device, index_of


class Stream(torch.Stream):
    """The next of a device's 32 pooled streams, or the one that `stream_id` names."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **kwargs: Any) -> Self:
        if "stream_id" not in kwargs:
            kwargs = {"device": torch.device("npu", index_of(device)), "priority": priority}
        return super().__new__(cls, **kwargs)

    @runtime.own_time
    def wait_event(self, event: Any) -> None:
        event.wait(self)

    @runtime.own_time
    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    @property
    def npu_stream(self) -> int:
        return self.stream_id


class Event(torch.Event):
    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Self:
        flags = {"enable_timing": enable_timing, "blocking": blocking, "interprocess": interprocess}
        return super().__new__(cls, "npu", **flags)

    def elapsed_time(self, end_event: torch.Event) -> float:
        # PyTorch's own method refuses a subclass as its argument.
        return runtime.native().milliseconds_between(self.event_id, end_event.event_id)


class ExternalEvent:
    """A flag that a graph can wait for. It stays set until it is reset."""

    def __init__(self) -> None:
        self._event = runtime.native().ExternalEvent()

    @runtime.own_time
    def record(self, stream: torch.Stream | None = None) -> None:
        self._event.record(stream or current_stream())

    @runtime.own_time
    def wait(self, stream: torch.Stream | None = None) -> None:
        self._event.wait(stream or current_stream())

    @runtime.own_time
    def reset(self, stream: torch.Stream | None = None) -> None:
        self._event.reset(stream or current_stream())


@runtime.own_time
def current_stream(device: DeviceLike = None) -> Stream:
    found = torch.accelerator.current_stream(index_of(device))
    return Stream(
        stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type
    )


@runtime.own_time
def default_stream(device: DeviceLike = None) -> Stream:
    found = current_stream(device)
    return Stream(stream_id=0, device_index=found.device_index, device_type=found.device_type)


@runtime.own_time
def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    def __init__(self, stream_ctx: torch.Stream | None) -> None:
        self.stream = stream_ctx
        self._previous: list[Stream] = []

    @runtime.own_time
    def __enter__(self) -> None:
        if self.stream is not None:
            # The current device's stream comes last, because setting a stream selects its device.
            devices = (self.stream.device_index, current_device())
            self._previous = [current_stream(device) for device in devices]
            set_stream(self.stream)

    @runtime.own_time
    def __exit__(self, *exception: object) -> None:
        for previous in self._previous:
            set_stream(previous)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
