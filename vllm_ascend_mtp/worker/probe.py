"""An optional source of device-level counts. The simulator provides one, and hardware does not."""

from typing import Protocol


class DeviceProbe(Protocol):
    def counts(self) -> dict[str, int]:
        """Cumulative counts of what this thread has asked of the device."""

    def begin_serving(self) -> None:
        """Start-up is over: from now on nothing may be captured or set up."""


attached: DeviceProbe | None = None
