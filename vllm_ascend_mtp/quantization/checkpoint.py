"""The weight files of a ModelSlim checkpoint, as one table of tensors."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from vllm_ascend_mtp.config.refusals import refuse

FLOATS = "BF16", "F16", "F32"
DAMAGED = "Check that the checkpoint is complete, and matches its description and config.json"


class Checkpoint:
    """The quantized files take precedence. Other files add tensors, such as a float MTP layer."""

    def __init__(self, folder: Path) -> None:
        self.file_of: dict[str, Path] = {}
        self._opened: dict[Path, Any] = {}
        main = _quantized_files(folder)
        others = set(folder.glob("[!.]*.safetensors")) - main
        for file in (*sorted(main), *sorted(others)):
            try:
                self._opened[file] = safe_open(file, "pt")
            except (OSError, SafetensorError) as error:
                refuse(f"{file} cannot be read ({error})", DAMAGED)
            for name in self._opened[file].keys():  # noqa: SIM118
                self.file_of.setdefault(name, file)
        self.own_names = [name for name, file in self.file_of.items() if file in main or not main]

    def __contains__(self, name: object) -> bool:
        return name in self.file_of

    def read(self, name: str) -> torch.Tensor:
        return self._opened[self.file_of[name]].get_tensor(name)

    def require(self, name: str, shape: Sequence[int], dtypes: Collection[str], type_: str) -> None:
        """Check a tensor's header.

        Axes of size 1 are ignored, as ModelSlim's versions differ there.
        """
        if name not in self:
            refuse(f"the checkpoint lacks the tensor {name}", DAMAGED)
        header = self._opened[self.file_of[name]].get_slice(name)
        if (dtype := header.get_dtype()) not in dtypes:
            refuse(
                f"the tensor {name} holds {dtype}, but {type_} must hold {' or '.join(dtypes)}",
                DAMAGED,
            )
        found = header.get_shape()
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            refuse(f"the tensor {name} has the shape {found}, not {list(shape)}", DAMAGED)

    def files_with(self, names: Collection[str]) -> list[str]:
        files = {self.file_of[name] for name in names}
        for file in files:
            for name in self._opened[file].keys():  # noqa: SIM118
                if name in names and self.file_of[name] != file:
                    refuse(
                        f"the tensor {name} is in both {self.file_of[name]} and {file}",
                        "Keep the files of one checkpoint",
                    )
        return sorted(map(str, files))


def _quantized_files(folder: Path) -> set[Path]:
    indexes = sorted(folder.glob("quant_model_weight*.index.json"))
    if not indexes:
        return set(folder.glob("quant_model_weight*.safetensors"))
    try:
        names = set(json.loads(indexes[0].read_bytes())["weight_map"].values())
        return {folder / name for name in names}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        refuse(f"{indexes[0]} is not an index of weights ({error})", DAMAGED)
