"""Loads the vendor's files from the checkouts that the user named."""

import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from conformance.vendor_tests import stand_ins

OP_PLUGIN, OPS_TRANSFORMER = "op-plugin", "ops-transformer"
CUSTOM_OPS = "test/test_custom_ops"

Checkouts = dict[str, Path]


class Absent(Exception):
    """The file's checkout was not named, or its revision lacks the file."""


@dataclass(frozen=True)
class Source:
    repository: str
    path: str

    def find(self, checkouts: Checkouts) -> Path:
        root = checkouts.get(self.repository)
        if root is None or not (root / self.path).is_file():
            raise Absent(f"needs {self.path} of {self.repository}")
        return root / self.path

    def load(self, checkouts: Checkouts) -> ModuleType:
        return _execute(self.find(checkouts))


def custom_op_test(stem: str) -> Source:
    return Source(OP_PLUGIN, f"{CUSTOM_OPS}/test_{stem}.py")


@functools.cache
def _execute(file: Path) -> ModuleType:
    """An import would leave bytecode in the checkout."""
    module = ModuleType(f"vendor_{file.stem}")
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    with stand_ins.importable():
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def suites_in(module: ModuleType) -> list[type[stand_ins.TestCase]]:
    return [
        member
        for member in vars(module).values()
        if isinstance(member, type) and stand_ins.TestCase in member.__mro__[1:]
    ]


def suite_of(module: ModuleType) -> Any:
    """An instance of the file's test class, whose methods include the golden functions."""
    return suites_in(module)[0]()
