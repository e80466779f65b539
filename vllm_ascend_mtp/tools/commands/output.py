"""Keeps a command's report apart from its libraries' logs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


@contextmanager
def standard_output_to_ourselves() -> Iterator[TextIO]:
    """vLLM and CANN log to standard output. Meanwhile theirs goes to standard error."""
    with os.fdopen(os.dup(1), "w") as ours:
        os.dup2(2, 1)
        try:
            yield ours
        finally:
            sys.stdout.flush()
            os.dup2(ours.fileno(), 1)
