"""`plan` asks start-up what it refuses and chooses the cells. `record` notes those that passed."""

import argparse

from tests.matrix.cells import BEYOND_PAIRS, IN_CI, Cell
from tests.matrix.passes import SOURCE, passes_on
from tests.matrix.plan import cover, refused_pairs
from tests.matrix.record import Record

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.matrix", description=__doc__)
    parser.add_argument("action", choices=["plan", "record"])
    action, record = parser.parse_args().action, Record.read()
    if action == "plan":
        refused = refused_pairs()
        cells = *cover(refused, map(Cell.named, IN_CI)), *map(Cell.named, BEYOND_PAIRS)
        names = map(str, cells)
        record.refused = {"+".join(pair): reason for pair, reason in refused.items()}
        record.cells = {name: record.cells.get(name, []) for name in names}
    else:
        record.note(SOURCE, passes_on(SOURCE))
    record.write()
