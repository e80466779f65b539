"""Check 2: each simulated operator has the real schema."""

from collections.abc import Iterator
from pathlib import Path

from conformance import records
from conformance.checks.findings import Finding, failed
from conformance.checks.names import resolve


def check(recorded: Path) -> Iterator[Finding]:
    for simulated in records.read(recorded, "schema"):
        name, ours = simulated["name"], simulated["schema"]
        try:
            real = str(resolve(f"torch.ops.{name}")._schema)
        except AttributeError:
            yield failed(name, "does not exist")
        else:
            # The text holds names, types, defaults and what is written to.
            yield Finding(name) if ours == real else failed(name, f"is\n{real}\nand not\n{ours}")
