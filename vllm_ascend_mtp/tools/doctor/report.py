"""The doctor's results, as a table or as JSON."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal, TextIO, get_args

Status = Literal["ok", "warning", "skipped", "failed"]

_NAME_WIDTH = 52
_INDENT = " " * 11


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str
    remedy: str = ""


def summarise(error: BaseException) -> str:
    """CANN's errors run to pages, and the cause is seldom on their first line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 600)


def write_table(results: Iterable[Result], out: TextIO) -> list[Result]:
    """A row appears as soon as it is known, so that a hang shows where it happened."""
    seen = []
    for result in results:
        seen.append(result)
        status = "FAILED" if result.status == "failed" else result.status
        print(f"{status:8} {result.name:{_NAME_WIDTH}} {result.detail}", file=out)
        if result.remedy:
            print(f"{_INDENT}-> {result.remedy}", file=out)
        out.flush()
    counts = Counter(result.status for result in seen)
    print("\n" + ", ".join(f"{counts[status]} {status}" for status in get_args(Status)), file=out)
    return seen


def write_json(results: list[Result], simulated: bool, out: TextIO) -> None:
    checks = [asdict(result) for result in results]
    report = {"healthy": is_healthy(results), "simulated": simulated, "checks": checks}
    print(json.dumps(report, indent=2), file=out)


def is_healthy(results: list[Result]) -> bool:
    return all(result.status != "failed" for result in results)
