"""Checks the model's files for faults that vLLM would ignore, misread or report unclearly."""

from __future__ import annotations

import codecs
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vllm_ascend_mtp.config.refusals import refuse

GENERATION = "generation_config.json"
DRAFTER_FILES = "config.json", "model.safetensors.index.json"
MODEL_FILES = *DRAFTER_FILES, GENERATION, "preprocessor_config.json"
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
)
READ_BY_VLLM = *MODEL_FILES, *TOKENIZER_FILES
_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_NUMBERS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens"


def check_files(folder: str, names: Iterable[str]) -> None:
    """Check those of `names` that exist. Nothing is checked for a model given by its hub id."""
    for file in (Path(folder, name) for name in names):
        if os.path.lexists(file):
            check_file(file)


def check_file(file: Path) -> None:
    if fault := fault_of(file):
        refuse(*fault)


def fault_of(file: Path) -> tuple[str, str] | None:
    try:
        content = file.read_bytes()
    except OSError as error:
        return (
            f"{file} cannot be read ({error.strerror})",
            "Fetch it again, or let this user read it",
        )
    if content.startswith(_MARKS):
        return f"{file} starts with a byte order mark (BOM)", "Save it as UTF-8 without one"
    if content.startswith(b"version https://git-lfs"):
        return f"{file} is a Git LFS pointer, not the file itself", "Run `git lfs pull`"
    try:
        text = content.decode()
        entries = json.loads(text) if file.suffix == ".json" else {}
    except UnicodeDecodeError as error:
        return f"{file} is not UTF-8 (at byte {error.start})", "Save it as UTF-8"
    except ValueError as error:
        return f"{file} is not valid JSON ({error})", "Correct it, or fetch it again"
    if not isinstance(entries, dict):
        return f"{file} does not hold a JSON object", "Correct it, or fetch it again"
    return _fault_of_defaults(file, entries) if file.name == GENERATION else None


def _fault_of_defaults(file: Path, entries: dict[str, Any]) -> tuple[str, str] | None:
    """Check the types in generation_config.json.

    With a string as `eos_token_id` no request stops, and with one as a sampling default every
    request fails.
    """
    ends = entries.get("eos_token_id")
    if ends is not None and any(
        type(n) is not int for n in (ends if type(ends) is list else [ends])
    ):
        return f"eos_token_id in {file} is {ends!r}", "Use a token's number, or a list of them"
    for key in _NUMBERS:
        value = 0 if entries.get(key) is None else entries[key]
        if not isinstance(value, int | float) or not math.isfinite(value):
            return f"{key} in {file} is {value!r}", "Use a number, without quotes"
    return None
