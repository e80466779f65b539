"""The part of the matrix that CI runs."""

import pytest

from tests.matrix.cells import IN_CI, Cell
from tests.matrix.passes import check_and_note

pytestmark = pytest.mark.slow


def marked(name):
    cell = Cell.named(name)
    alone = cell.ranks == 1 and "one-server" in cell
    return pytest.param(cell, id=name, marks=() if alone else pytest.mark.ranks)


@pytest.mark.parametrize("cell", [marked(cell) for cell in IN_CI])
def test_the_text_and_the_drafts_are_right_and_decoding_stays_in_graphs(cell):
    check_and_note(cell)
