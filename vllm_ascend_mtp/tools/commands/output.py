"""Keeps a command's report apart from its libraries' logs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from vllm_ascend_mtp.tools.commands import CommandError


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yields the real stdout, and meanwhile redirects vLLM's and CANN's logs to stderr."""
    with os.fdopen(os.dup(1), "w") as ours:
        os.dup2(2, 1)
        try:
            yield ours
        finally:
            sys.stdout.flush()
            os.dup2(ours.fileno(), 1)


def check_writable(option: str, file: Path) -> None:
    """Call this before a long run, so that a bad path does not lose its result."""
    if file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise CommandError(f"{option} {file} is not a file in a folder that can be written to.")
