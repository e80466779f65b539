"""Check 4: no operator that reaches the device falls back to the CPU."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
import torchgen
import yaml

from conformance import records
from conformance.checks.findings import Finding, failed

_COMPOSITE = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


def check(recorded: Path) -> Iterator[Finding]:
    for launch in records.read(recorded, "launch"):
        if (name := launch["name"]).startswith(("aten::", "npu::")):
            yield Finding(name) if runs_on_npu(name) else failed(name, "falls back to the CPU")


def check_refusals(recorded: Path) -> Iterator[Finding]:
    """The test suite meets more operators than the recorded runs do, and this list guards it."""
    for record in records.read(recorded, "refusal"):
        name = record["name"]
        if record["refused"] != runs_on_npu(name):
            yield Finding(name)
        elif record["refused"]:
            yield failed(name, "runs on the NPU, yet simulator/missing_kernels.py lists it")
        else:
            yield failed(name, "falls back to the CPU, yet simulator/missing_kernels.py omits it")


def runs_on_npu(name: str) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(name):
        return False
    if has_kernel(name, "PrivateUse1"):
        return True
    if name in _delegates():
        return runs_on_npu(_delegates()[name])
    return any(has_kernel(name, key) for key in _COMPOSITE)


@cache
def _delegates() -> dict[str, str]:
    """A structured operator, such as `fmax`, has a composite kernel that only calls `fmax.out`."""
    file = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    return {
        f"aten::{entry['func'].partition('(')[0]}": f"aten::{entry['structured_delegate']}"
        for entry in yaml.load(file.read_text(), yaml.CSafeLoader)
        if "structured_delegate" in entry
    }
