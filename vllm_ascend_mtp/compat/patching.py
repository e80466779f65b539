"""Installs wrappers around vLLM's functions."""

from typing import Any


def patch_once(owner: object, name: str, wrapper: Any) -> None:
    """Set `owner.name` to `wrapper`, unless the wrapper's module has already replaced it.

    vLLM may call a plugin's hooks several times in one process, and the wrappers must not stack.
    """
    if getattr(owner, name).__module__ != wrapper.__module__:
        setattr(owner, name, wrapper)
