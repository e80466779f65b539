"""The plan and its results, as they are committed, and the page that is made from them."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from itertools import combinations, product
from pathlib import Path

from tests.harness.server import ROOT
from tests.matrix.cells import AXES, Cell
from tests.matrix.plan import PAIRS, smallest_with

FILE, PAGE = Path(__file__).with_name("record.json"), ROOT / "docs/support.md"
_GENERATED = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
# What the page calls each value of an axis. One that is left out goes by its own name.
_NAMES = {
    "deepseek-v3": "DeepSeek-V3",
    "deepseek-v3.2": "DeepSeek-V3.2",
    "glm-4": "GLM-4",
    "glm-4-lite": "GLM-4 Lite",
    "glm-5.2": "GLM-5.2",
    "qwen3.5": "Qwen3.5",
    "qwen3.5-moe": "Qwen3.5 MoE",
    "qwen3-next": "Qwen3-Next",
    "ACL": "ACL graphs",
    "eager": "eager mode",
    "bounded": "bounded lengths",
    "exact": "exact lengths",
    **{f"K{drafts}": f"K = {drafts}" for drafts in (0, 1, 3, 5)},
    "K2of3": "a schedule of drafts",
    **{f"{kind}1": f"no {kind}" for kind in ("TP", "DP", "PCP", "DCP")},
    **{f"{kind}2": kind for kind in ("TP", "DP", "PCP", "DCP")},
    "no-EP": "no EP",
    "one-server": "a single server",
    "disaggregated": "a decode server",
    "pipelined": "a pipelined prefill server",
    "chunked": "chunked prefill",
    "unchunked": "no chunked prefill",
    "prefix-cache": "prefix caching",
    "no-prefix-cache": "no prefix caching",
    "async": "async scheduling",
    "sync": "`--no-async-scheduling`",
    "deep": "`--async-scheduling-depth 4`",
    "greedy": "greedy sampling",
    "random": "random sampling",
    "penalties": "penalties with logprobs",
    "no-forks": "no forked decoding",
    "forks": "forked decoding",
    "bf16-cache": "a bf16 KV cache",
    "int8-cache": "an int8 KV cache",
    "unsharded": "no `finegrained_tp_config`",
    "sharded": "`finegrained_tp_config`",
    "no-DBO": "no micro-batches",
    "DBO": "micro-batches",
    "no-flashcomm": "no `enable_flashcomm1`",
    "flashcomm": "`enable_flashcomm1`",
    "gather": "the all-gather prefill exchange",
    "all-to-all": "the all-to-all prefill exchange",
    "no-EPLB": "no expert balance",
    "EPLB": "expert balance",
    "no-pool": "no cache pool",
    "pool": "a cache pool",
}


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
        sections = self._totals(), self._refusals(), _without_effect(), self._gaps(), _features()
        text = "".join("\n" + "\n".join(lines) + "\n" for lines in sections if lines)
        return _GENERATED.sub(lambda _: text + "\n", PAGE.read_text())

    def _accepted(self):
        return [pair for pair in PAIRS if "+".join(pair) not in self.refused]

    def _totals(self):
        accepted = self._accepted()
        passed = Counter(device for pair in accepted for device in self.devices_of(pair))
        return [
            f"Start-up accepts {len(accepted):,} pairs and refuses {len(self.refused)}. Of the "
            f"accepted pairs, {passed['simulator']:,} have passed on the simulator and "
            f"{passed['npu'] or 'none'} on an NPU.",
            self.origin(),
        ]

    def _refusals(self):
        by_reason = defaultdict(list)
        for name, reason in self.refused.items():
            pair = name.split("+")
            # The message can then be about PCP, and not about the pair.
            adds_pcp = "PCP2" not in pair and "PCP2" in smallest_with(pair)
            by_reason[reason].append(_pair(pair) + " (tried on PCP ranks)" * adds_pcp)
        rows = [("<br>".join(pairs), _with_code(reason)) for reason, pairs in by_reason.items()]
        return _section("Refused at start-up", ("Combination", "Message"), rows)

    def _gaps(self):
        rows = [(_pair(pair),) for pair in self._accepted() if not self.devices_of(pair)]
        rows += [(f"`{name}`",) for name, devices in self.cells.items() if not devices]
        return _section("Accepted, but without a recorded pass", ("Pair or configuration",), rows)


def _without_effect():
    tried, others = set(PAIRS), defaultdict(list)
    for axes in combinations(AXES, 2):
        for first, second in product(*axes):
            if (first, second) not in tried:
                others[second].append(first)
    rows = [(_name(value), _names(firsts)) for value, firsts in others.items()]
    return _section("Accepted, but one of the two has no effect", ("Feature", "With any of"), rows)


def _features():
    rows = [(_name(default), _names(others)) for default, *others in AXES]
    return _section("The features that are paired", ("Default", "Alternatives"), rows)


def _section(title, header, rows):
    table = header, ["---"] * len(header), *rows
    return [f"## {title}", "", *(f"| {' | '.join(row)} |" for row in table)] if rows else []


def _name(value):
    return _NAMES.get(value, value)


def _names(values):
    return ", ".join(map(_name, values))


def _pair(pair):
    return " + ".join(map(_name, pair))


def _with_code(message):
    return re.sub(r"(?<![`\w-])(--[a-z-]+|\w+_\w+)(?![`\w\"])", r"`\g<0>`", message)
