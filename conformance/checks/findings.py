"""What a check says about one subject."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["passed", "failed", "unchecked"] = "passed"
    detail: str = ""


def failed(subject: str, detail: object) -> Finding:
    return Finding(subject, "failed", str(detail))


def unchecked(subject: str, detail: str) -> Finding:
    return Finding(subject, "unchecked", detail)
