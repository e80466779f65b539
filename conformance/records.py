"""What passes between the two environments: JSON lines, in one file for each process."""

import json
import os
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]
"""A `kind` (call, launch, schema or refusal), a `name`, and what goes with that kind."""


class Writer:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._seen: set[str] = set()

    def add(self, kind: str, name: str, **details: Any) -> None:
        """Written at once, because a worker may be killed rather than left to exit."""
        line = json.dumps({"kind": kind, "name": name, **details})
        if line not in self._seen:
            self._seen.add(line)
            with (self._directory / f"{os.getpid()}.jsonl").open("a") as file:
                file.write(line + "\n")


def read(directory: Path, kind: str) -> list[Record]:
    """The distinct records of one kind, from anywhere under `directory`."""
    files = directory.rglob("*.jsonl")
    lines = sorted({line for file in files for line in file.read_text().splitlines()})
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        layout = {"shape": list(value.shape), "strides": list(value.stride())}
        return {**layout, "dtype": _name(value.dtype), "on_host": value.is_cpu}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, torch.dtype):
        return {"dtype": _name(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return {"object": type(value).__name__}


def rebuild(described: Any) -> Any:
    """The value again, with a meta tensor for each one that was on the device."""
    if isinstance(described, list):
        return [rebuild(item) for item in described]
    if not isinstance(described, dict):
        return described
    if "object" in described:
        return object()
    dtype = getattr(torch, described["dtype"])
    if "shape" not in described:
        return dtype
    device = "cpu" if described["on_host"] else "meta"
    return torch.empty_strided(described["shape"], described["strides"], dtype=dtype, device=device)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
