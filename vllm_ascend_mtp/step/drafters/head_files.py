"""Finds a drafting head's tensors, and tells P-MTP from classic Medusa by their names."""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

from vllm_ascend_mtp.config.refusals import refuse

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_PATTERNS = ["*.safetensors", "medusa_lm_head.pt"]
# Maps the tensor names of P-MTP, of the original Medusa and of vLLM's Medusa to those in heads.py.
_RENAMED = {
    r"mtp\.(?:layers\.0\.mlp\.)?(\w+\.weight)": r"mtp.\1",
    r"(model\.embed_tokens\.weight|lm_head\.weight)": r"\1",
    r"(\d+)\.(\d+)\.linear\.(weight|bias)": r"blocks.\1.\2.\3",
    r"(\d+)\.\d+\.weight": r"outputs.\1.weight",
    r"blocks\.(\d+)\.layers\.(\d+)\.(weight|bias)": r"blocks.\1.\2.\3",
    r"lm_heads\.(\d+)\.weight": r"outputs.\1.weight",
}
_PREFIX = re.compile(r"^(language_model|medusa_heads?)\.")
_REMEDY = 'Point "model" in --speculative-config at the head that was trained for this model'


@dataclass
class HeadFiles:
    place: str
    tensors: dict[str, torch.Tensor]
    """They are memory-mapped, and have not been read yet."""

    @classmethod
    def find(cls, place: str, revision: str | None) -> HeadFiles:
        folder = Path(place)
        if not folder.is_dir():
            if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", place):
                refuse(f"the drafter's directory {place} does not exist", _REMEDY)
            folder = Path(download_weights_from_hf(place, None, _PATTERNS, revision))
        files = [file for pattern in _PATTERNS for file in sorted(folder.glob(pattern))]
        found = cls(place, dict(pair for file in files for pair in _read(file)))
        if not (found.is_recurrent or found.count("blocks")):
            refuse(f"{place} holds neither a P-MTP head (mtp.fc.weight) nor Medusa heads", _REMEDY)
        return found

    @property
    def is_recurrent(self) -> bool:
        return any(name.startswith("mtp.") for name in self.tensors)

    def count(self, prefix: str) -> int:
        numbers = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", name) for name in self.tensors)
        return max((int(found[1]) + 1 for found in numbers if found), default=0)

    def get(self, name: str, *shape: int | None) -> torch.Tensor:
        """None in `shape` stands for any size."""
        if name not in self.tensors:
            refuse(f"the head in {self.place} lacks the tensor {name}", _REMEDY)
        found = list(self.tensors[name].shape)
        wanted = [size or actual for size, actual in zip(shape, [*found, 0, 0], strict=False)]
        if found != wanted:
            refuse(f"{name} in {self.place} has the shape {found}, not {wanted}", _REMEDY)
        return self.tensors[name]


def _read(file: Path) -> Iterator[tuple[str, torch.Tensor]]:
    try:
        if file.suffix == ".pt":
            stored = torch.load(file, "cpu", weights_only=True, mmap=True)
            read = stored.get
        else:
            stored = safe_open(file, "pt")
            read = stored.get_tensor
    except (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        refuse(f"{file} cannot be read ({error})", "Fetch it again")
    for name in stored.keys():  # noqa: SIM118
        for pattern, ours in _RENAMED.items():
            if found := re.fullmatch(pattern, _PREFIX.sub("", name)):
                yield found.expand(ours), read(name)
