"""The part of the matrix that CI runs: each family, in the layouts that its operators use."""

import pytest

from tests.matrix.cells import Cell
from tests.matrix.trial import check_cell

pytestmark = pytest.mark.slow

CELLS = (
    "deepseek-v3+forks+K5+random",
    "deepseek-v3.2+W8A8",
    "deepseek-v3.2+TP2+DCP2+K1",
    "glm-4+W8A8+TP2+EP+random",
    "glm-4-lite+sync+penalties",
    "glm-5.2+TP2+DP2+EP",
    "glm-5.2+W8A8+disaggregated",
    "glm-5.2+PCP2+K1+torchair",
)


def marked(name):
    cell = Cell.named(name)
    alone = cell.ranks == 1 and "disaggregated" not in cell
    return pytest.param(cell, id=name, marks=() if alone else pytest.mark.ranks)


@pytest.mark.parametrize("cell", map(marked, CELLS))
def test_the_text_and_the_drafts_are_right_and_decoding_stays_in_graphs(cell):
    check_cell(cell)
