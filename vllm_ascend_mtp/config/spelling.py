"""Suggestions for a name that is not known."""

import difflib
import re
from collections.abc import Iterable

# These shared prefixes and suffixes would make unrelated names look similar.
_COMMON = re.compile(r"^vllm_ascend_|^enable_|_config$|_tensor_parallel_size$")
_CLOSE = 0.8


def closest(name: str, known: Iterable[str]) -> str | None:
    names = list(known)
    close = difflib.get_close_matches(_stem(name), [_stem(each) for each in names], 1, _CLOSE)
    return next((each for each in names if [_stem(each)] == close), None)


def remedy_for(name: str, known: Iterable[str]) -> str:
    return f'Did you mean "{close}"?' if (close := closest(name, known)) else "Remove it."


def _stem(name: str) -> str:
    return _COMMON.sub("", _COMMON.sub("", str(name).lower().replace("-", "_")))
