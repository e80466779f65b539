"""Published figures for one rank's device. None has been measured by this project."""

from dataclasses import dataclass

GIB = 1 << 30


@dataclass(frozen=True)
class Chip:
    device_name: str
    memory_bytes: int
    """What torch-npu reports as the total, in public logs. It is less than the nominal 64 GiB."""
    bytes_per_second: float
    half_flops: float
    """Operations a second in bf16. In int8 the chip does twice as many."""
    ranks_per_card: int


CHIPS = {
    # Sources disagree on an A2's bandwidth. An A3 die's is higher, so the roofline still holds.
    "A2": Chip("Ascend910B3", 65_452_113_920, 1.6e12, 313e12, 1),
    "A3": Chip("Ascend910_9391", 65_787_658_240, 1.6e12, 376e12, 2),
}
