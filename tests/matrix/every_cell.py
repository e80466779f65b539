"""What `make matrix` runs: the planned cells of one shard that have not passed on this source."""

import pytest

from tests.matrix.cells import Cell
from tests.matrix.passes import PASSED, check_and_note, has_passed
from tests.matrix.record import Record


def pytest_generate_tests(metafunc):
    index, shards = metafunc.config.getoption("shard")
    names = list(Record.read().cells)[index - 1 :: shards]
    metafunc.parametrize("name", sorted(names, key=lambda name: -Cell.named(name).cost))


def test_cell(name):
    if has_passed(cell := Cell.named(name)):
        pytest.skip(f"it has passed on this source. Remove {PASSED} to start afresh")
    check_and_note(cell)
