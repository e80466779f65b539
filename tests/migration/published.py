"""The flags of the commands that vllm-ascend publishes for DeepSeek-V3, V3.2 and GLM."""

import shlex
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_name("published.tsv")


class Command(NamedTuple):
    source: str
    model: str
    """A name in `benchmarks.models`."""
    weights: str
    chip: str
    environment: dict[str, str]
    flags: str

    def line(self):
        variables = shlex.join(f"{name}={value}" for name, value in self.environment.items())
        return "\t".join(self._replace(environment=variables))


def commands():
    rows = (Command(*line.split("\t")) for line in FILE.read_text().splitlines())
    return [
        row._replace(environment=dict(each.split("=", 1) for each in shlex.split(row.environment)))
        for row in rows
    ]
