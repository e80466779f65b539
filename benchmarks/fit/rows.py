"""Reads the tables of measured times. A row is fitted, only checked, or left out for a reason."""

import csv
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.fit import shapes
from vllm_ascend_mtp.simulator.clock.entry import ChipName
from vllm_ascend_mtp.simulator.clock.forms import Work

_SOURCES = {
    "hudingyi688": "aiconfigurator",
    "Horacehxw": "msmodeling",
    "hicann": "cann-bench",
    "sgl-project": "sgl-kernel-npu",
    "Azhu-c": "zxavllm",
    "tsukiyokai": "TileRT",
    "flagos-ai": "FlagGems",
}
_SHARDED = ("all_gather", "reduce_scatter")


@dataclass(frozen=True)
class Row:
    chip: ChipName
    entry: str
    work: Work
    microseconds: float
    source: str

    @property
    def shape(self) -> tuple[str, str, Work]:
        """Rows that share this are duplicates, and stay on one side of any split."""
        return self.chip, self.entry, self.work


@dataclass
class Tables:
    fitted: list[Row] = field(default_factory=list)
    checks: dict[str, list[Row]] = field(default_factory=dict)
    """Rows that no fit sees, by what they are."""
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """By reason."""


def records(file: Path, *columns: str) -> Iterator[dict[str, str]]:
    with file.open(encoding="utf-8-sig", newline="") as lines:
        reader = csv.DictReader(lines)
        if missing := set(columns) - set(reader.fieldnames or ()):
            raise ValueError(f"{file} lacks the columns {sorted(missing)}.")
        yield from reader


def read(folder: Path) -> Tables:
    tables = Tables()
    common = ("chip", "us", "source", "note")
    for file, columns, place in (
        ("kernels.csv", ("kernel", "core", "input_shapes", "dtypes"), _place_kernel),
        ("collectives.csv", ("op", "ranks", "bytes"), _place_collective),
    ):
        for line, record in enumerate(records(folder / file, *common, *columns), start=2):
            try:
                place(tables, record)
            except (ValueError, IndexError, TypeError) as error:
                raise ValueError(f"{folder / file}, line {line}: {error}") from error
    return tables


def _row(record: dict[str, str], priced: shapes.Priced) -> Row:
    owner, time = record["source"].partition("/")[0], float(record["us"])
    if not 0 < time < math.inf:
        raise ValueError(f"a time must be positive, not {time}")
    chip: ChipName = "A2" if record["chip"] == "A2" else "A3"
    return Row(chip, *priced, time, _SOURCES.get(owner, owner))


def _why_unusable(record: dict[str, str]) -> str | None:
    kernel, note, text = record["kernel"], record["note"], record["input_shapes"]
    if "side stream" in note:
        return "on a second stream, so the time includes waiting"
    if "timed from the host" in note or note == "about":
        return "timed from the host"
    if "few are live" in note or (kernel == "GroupedMatmul" and record["dtypes"] == "bf16"):
        return "the number of live rows is not recorded"
    if kernel == "LightningIndexer" and not note.startswith("ctx"):
        return "the context is not recorded"
    if kernel == "FusedInferAttentionScore" and "2048,2048" not in text:
        return "the lengths are not recorded as shapes"
    if record["chip"] == "A2" and record["dtypes"] == "int64":
        return "large int64 kernels, apparently on the AI CPU; the slowest sets its pace"
    return None


def _place_kernel(tables: Tables, record: dict[str, str]) -> None:
    kernel, text, note = record["kernel"], record["input_shapes"], record["note"]
    if kernel.startswith("MoE FFN"):
        return _check(tables, "experts' microbenchmark", _experts(record))
    reason = _why_unusable(record)
    if reason:
        priced = None
    elif record["core"].startswith("AI_CPU") and text != "N/A":
        priced = "ai_cpu", Work(width=math.prod(shapes.parse(text)[0]))
    else:
        priced = shapes.describe(kernel, text, record["dtypes"], note)
    if priced is None:
        reason = reason or "no entry is fitted to this kernel"
        tables.left_out.setdefault(reason, []).append(kernel)
    elif "microbench" in note:
        _check(tables, f"{priced[0]} microbenchmark", _row(record, priced))
    elif kernel in ("sparse_flash_attention", "gather", "scatter"):
        _check(tables, f"{priced[0]} on A2, in other layouts", _row(record, priced))
    else:
        tables.fitted.append(_row(record, priced))


def _check(tables: Tables, what: str, row: Row) -> None:
    tables.checks.setdefault(what, []).append(row)


def _experts(record: dict[str, str]) -> Row:
    """Both products as one, so the check leaves out a fixed cost, the routing and the SwiGLU."""
    (tokens, hidden), (local, width, _) = shapes.parse(record["input_shapes"])
    choices, experts = map(int, re.findall(r"\d+", record["note"])[:2])
    hit = local * (1 - (1 - choices / experts) ** tokens)
    rows = tokens * choices * local / experts
    return _row(record, shapes.matmul("grouped_int8", rows, hidden, width * 3 // 2, hit))


def _place_collective(tables: Tables, record: dict[str, str]) -> None:
    kind, ranks = record["op"].removeprefix("moe_"), int(record["ranks"])
    work = Work(ranks=ranks, sent=int(record["bytes"]) * (ranks if kind in _SHARDED else 1))
    if "host-timed" in record["note"]:
        tables.left_out.setdefault("timed from the host", []).append(kind)
    elif kind == "dispatch_ffn_combine":
        tables.left_out.setdefault("no entry is fitted to this kernel", []).append(kind)
    elif kind in ("dispatch", "combine"):
        tables.fitted.append(_row(record, (kind, work)))
    elif "in model" in record["note"]:
        _check(tables, "collectives in a model", _row(record, (f"{kind}_{ranks}", work)))
    else:
        tables.fitted.append(_row(record, (f"{kind}_{ranks}", work)))
