"""`python -m MODULE`, as a test runs it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.preloaded import Preloaded
from tests.harness.server import ENVIRONMENT, ROOT, simulating


def run_module(module, *arguments, env=None, cold=False, cwd=ROOT):
    """Runs it to its end, and returns its status and output. A cold run starts Python afresh."""
    environment = os.environ | ENVIRONMENT | (env or {})
    command = [sys.executable, "-m", module, *map(str, arguments)]
    if cold or not simulating():  # A real device does not survive a fork.
        return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = Preloaded(module, arguments, environment, cwd, *outputs)
        try:
            status = process.wait()
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, status, *(file.read_text() for file in outputs))
