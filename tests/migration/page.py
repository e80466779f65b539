"""Writes the table of settings into docs/migration.md: `python -m tests.migration.page`."""

import re
from pathlib import Path

from vllm_ascend_mtp.config.migration import TABLE

FILE = Path(__file__).parents[2] / "docs/migration.md"
_GENERATED = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)


def rewritten():
    lines = []
    for place, rules in TABLE.items():
        where = place.value if " " in place.value else f"`{place.value}`"
        lines += ["", f"| In {where} | Outcome | Note |", "|---|---|---|"]
        for name, rule in rules.items():
            note = ". ".join(filter(None, (rule.note, rule.hint)))
            note = re.sub(r"--[a-z-]+|\w+_\w+", r"`\g<0>`", note)
            lines.append(f"| `{name}` | {rule.outcome} | {note}. |")
    page, count = _GENERATED.subn("\n".join([*lines, "", ""]), FILE.read_text())
    assert count == 1, f"{FILE} has lost the comments around its table."
    return page


if __name__ == "__main__":
    FILE.write_text(rewritten())
