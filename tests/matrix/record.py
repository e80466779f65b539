"""The plan and its results, as they are committed, and the page that is made from them."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tests.harness.server import ROOT
from tests.matrix.cells import AXES, AXIS_OF, Cell
from tests.matrix.plan import PAIRS

FILE, PAGE = Path(__file__).with_name("record.json"), ROOT / "docs/support.md"
_GENERATED = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)


@dataclass
class Record:
    refused: dict
    """Start-up's reason, by pair of values."""
    cells: dict
    """The devices that each cell has passed on."""
    source: str = ""
    """The digest of the product's source that every one of those passes ran on."""
    commits: list = field(default_factory=list)
    """The commits that they ran on, which differ only outside that source."""

    @classmethod
    def read(cls):
        return cls(**json.loads(FILE.read_text()))

    def write(self):
        FILE.write_text(json.dumps(asdict(self), indent=1) + "\n")
        PAGE.write_text(self.page())

    def note(self, source, passes):
        """Adds passes on `source`, and drops any on other source."""
        if source != self.source:
            self.cells, self.source, self.commits = {name: [] for name in self.cells}, source, []
        for each in passes:
            if each.cell in self.cells:
                self.cells[each.cell] = sorted({*self.cells[each.cell], each.device})
                self.commits = sorted({*self.commits, each.commit})

    def origin(self):
        if not self.commits:
            return "No pass is recorded."
        commits = " or ".join(f"`{commit}`" for commit in self.commits)
        return f"Every pass ran on commit {commits}, whose source has the digest `{self.source}`."

    def devices_of(self, pair):
        holding = (name for name in self.cells if set(pair) <= set(Cell.named(name)))
        return {device for name in holding for device in self.cells[name]}

    def page(self):
        reasons = list(dict.fromkeys(self.refused.values()))

        def entry(pair):
            if AXIS_OF[pair[0]] == AXIS_OF[pair[1]]:
                return ""
            if pair not in PAIRS:
                return "-"
            if reason := self.refused.get("+".join(pair)):
                return f"**{1 + reasons.index(reason)}**"
            return " ".join(sorted(device[0].upper() for device in self.devices_of(pair))) or "?"

        shown = [*AXES[0], *(value for axis in AXES[1:] for value in axis[1:])]
        rows = [["", *shown[:-1]], ["---"] * len(shown)]
        for at, value in enumerate(shown[len(AXES[0]) :], len(AXES[0])):
            entries = [entry((other, value)) for other in shown[:at]]
            rows.append([f"**{value}**", *entries, *[""] * (len(shown) - 1 - at)])
        lines = ["", self.origin(), "", *(f"| {' | '.join(row)} |" for row in rows), ""]
        lines += [
            f"{number}. {reason[0].upper()}{reason[1:]}" for number, reason in enumerate(reasons, 1)
        ]
        return _GENERATED.sub(lambda _: "\n".join([*lines, "", ""]), PAGE.read_text())
