import contextlib
import os
import subprocess
import sys
import textwrap

import pytest

from vllm_ascend_mtp import simulator
from vllm_ascend_mtp.simulator import runtime

simulator.install()


@pytest.fixture
def counted():
    """`with counted() as counts:` leaves in `counts` those that the block changed."""
    probe = simulator.Probe()

    @contextlib.contextmanager
    def measure():
        before, changes = probe.counts(), {}
        yield changes
        changes.update({k: n - before[k] for k, n in probe.counts().items() if n != before[k]})
        for amount in ("simulator_ns", "attention_cache_bytes"):
            changes.pop(amount, None)

    return measure


@pytest.fixture
def begin_serving():
    yield simulator.Probe().begin_serving
    runtime.serving.clear()


@pytest.fixture
def run_python():
    """Runs a program in a process of its own, with extra environment variables."""

    def run(program, **environment):
        return subprocess.run(
            [sys.executable, "-c", textwrap.dedent(program)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )

    return run
