"""The cells that have passed on this machine. Each has a file, so shards merge by copying."""

import json
import warnings
from dataclasses import asdict, dataclass

from tests.harness.server import ROOT, simulating
from tests.matrix.source import commit, source_digest
from tests.matrix.trial import check_cell

PASSED = ROOT / "build/matrix"
SOURCE = source_digest()


@dataclass(frozen=True)
class Pass:
    cell: str
    device: str
    commit: str
    source: str
    """The digest of the product's source."""

    def save(self, folder=PASSED):
        (folder / self.device).mkdir(parents=True, exist_ok=True)
        (folder / self.device / f"{self.cell}.json").write_text(json.dumps(asdict(self)))


def passes_on(source, folder=PASSED):
    found = (Pass(**json.loads(file.read_text())) for file in sorted(folder.glob("*/*.json")))
    return [each for each in found if each.source == source]


def _device():
    return "simulator" if simulating() else "npu"


def has_passed(cell):
    return any((each.cell, each.device) == (str(cell), _device()) for each in passes_on(SOURCE))


def check_and_note(cell):
    hoped_for = Pass(str(cell), _device(), commit(), SOURCE)
    check_cell(cell)
    if source_digest() == SOURCE:
        hoped_for.save()
    else:
        warnings.warn(f"{cell} does not count: the source changed during the run.", stacklevel=1)
