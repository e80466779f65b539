"""What `make matrix` runs: the planned cells of one shard that have not passed yet."""

import re

import pytest

from tests.harness.server import simulating
from tests.matrix.cells import Cell
from tests.matrix.record import PASSED, Record
from tests.matrix.trial import check_cell


def pytest_generate_tests(metafunc):
    shard = re.fullmatch(r"([1-9]\d*)/(\d+)", given := metafunc.config.getoption("shard"))
    if not shard or int(shard[1]) > int(shard[2]):
        pytest.exit(
            f"--shard is {given!r}. Use I/N, with I from 1 to N.", pytest.ExitCode.USAGE_ERROR
        )
    metafunc.parametrize("name", list(Record.read().cells)[int(shard[1]) - 1 :: int(shard[2])])


def test_cell(name):
    passed = PASSED / ("simulator" if simulating() else "npu") / name
    if passed.exists():
        pytest.skip(f"it has passed. Remove {PASSED} to start afresh")
    check_cell(Cell.named(name))
    passed.parent.mkdir(parents=True, exist_ok=True)
    passed.touch()
