"""The support table says what start-up does and what has been run."""

import pytest

from tests.matrix.cells import Cell
from tests.matrix.plan import PAIRS, refusal, smallest_with
from tests.matrix.record import PAGE, Record

RECORD = Record.read()


def test_every_pair_has_passed_or_is_refused():
    unknown = [p for p in PAIRS if "+".join(p) not in RECORD.refused and not RECORD.devices_of(p)]
    assert unknown == [], "Run `make matrix-plan matrix`."


def test_the_page_is_current():
    assert PAGE.read_text() == RECORD.page(), "Run `make matrix-plan`."


@pytest.mark.slow
def test_start_up_still_refuses_and_accepts_what_was_recorded():
    for pair, reason in RECORD.refused.items():
        assert refusal(smallest_with(pair.split("+"))) == reason
    assert [name for name in RECORD.cells if refusal(Cell.named(name))] == []
    assert "Use either --prefill-context" in refusal(Cell.of("glm-5.2", "PCP2", "DCP2"))
