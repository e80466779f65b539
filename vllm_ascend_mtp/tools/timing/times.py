"""The file that `doctor --time` writes, and `preflight --calibration` reads."""

import json
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import BaseModel, Field, ValidationError

VERSION: Final = 1

Microseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Times(BaseModel, extra="forbid"):
    version: Literal[1]
    device: str
    simulated: bool
    kernels: dict[str, dict[int, Microseconds]] = {}
    """By class and size."""
    overheads: dict[str, Microseconds] = {}


def read_times(file: Path) -> Times:
    try:
        times = Times.model_validate(json.loads(file.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "top level"
        raise ValueError(f"{file} is not from `doctor --time`: {where}: {first['msg']}.") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{file} cannot be read as JSON: {error}.") from None
    if times.simulated:
        raise ValueError(f"{file} was timed on the simulator. Run `doctor --time` on an NPU.")
    return times
