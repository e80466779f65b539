"""Writes the tables of docs/migration.md: `python -m tests.migration.page`."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from tests.migration.check import preflights, verdicts
from vllm_ascend_mtp.config.table import TABLE

FILE = Path(__file__).parents[2] / "docs/migration.md"
STALE = "Run `python -m tests.migration.page`."


def section(name):
    return _marked(name).search(FILE.read_text())[0]


def table():
    lines = []
    for place, rules in TABLE.items():
        where = place.value if " " in place.value else f"`{place.value}`"
        lines += ["", f"| In {where} | Outcome | Note |", "|---|---|---|"]
        alike = defaultdict(list)
        for name, rule in rules.items():
            alike[rule.outcome, rule.text].append(name)
        for (outcome, text), names in alike.items():
            lines.append(f"| {_listed(names)} | {outcome} | {_with_code(text)}. |")
    return "\n".join([*lines, "", ""])


def counts():
    tried, problems = verdicts(), preflights()
    failures, starting = defaultdict(list), []
    for command, verdict in tried:
        if why := verdict.refusal or " ".join(problems.get(verdict.layout, ())):
            failures[why].append(command.source)
        else:
            starting.append(verdict)
    eager = sum(verdict.drafts_eagerly for verdict in starting)
    rows = {
        "Start unchanged": len(starting) - eager,
        "Start unchanged, but draft outside the graphs until `enforce_eager` is removed": eager,
        "Do not start": len(tried) - len(starting),
        "Total": len(tried),
    }
    lines = ["", "| Outcome | Commands |", "|---|---|"]
    lines += [f"| {name} | {count} |" for name, count in rows.items()]
    run = [verdict.layout for verdict in starting if verdict.layout in problems]
    ignored = Counter(name for verdict in starting for name in verdict.ignored)
    lines += [
        "",
        f"Of the {len(starting)} commands that start, {len(run)} have passed preflight, in "
        f"{len(set(run))} distinct layouts. Some of them have a setting that is ignored:",
        "",
        "| Ignored setting | Commands |",
        "|---|---|",
        *(f"| `{name}` | {count} |" for name, count in ignored.most_common()),
        "",
        "| Commands that do not start | Source | Reason |",
        "|---|---|---|",
    ]
    for why, sources in failures.items():
        files = dict.fromkeys(source.partition(":")[0] for source in sources)
        lines.append(f"| {len(sources)} | {_listed(files)} | {_with_code(why)} |")
    return "\n".join([*lines, "", ""])


def _marked(name):
    return re.compile(rf"(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)", re.DOTALL)


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def _with_code(text):
    return re.sub(r"--[a-z-]+|\w+_\w+", r"`\g<0>`", text)


if __name__ == "__main__":
    for name, write in {"table": table, "counts": counts}.items():
        before, after = _marked(name).split(FILE.read_text())
        FILE.write_text(before + write() + after)
