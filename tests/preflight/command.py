"""`vllm-ascend-mtp preflight --json`, as a test runs it."""

import json
import shlex
import tempfile
from pathlib import Path

from tests.harness.program import run_module
from tests.migration.commands import ENVIRONMENT


def preflight(model, chip, *flags, cold=False):
    arguments = "preflight", model, "--chip", chip, "--json", *flags
    run = run_module("vllm_ascend_mtp.cli", *arguments, env=ENVIRONMENT, cold=cold)
    print(run.stderr[-6000:])
    report = json.loads(run.stdout)
    assert run.returncode == bool(report["problems"])
    return report


def examine(config, chip, command, cold=False):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.json")
        file.write_text(json.dumps(config), encoding="utf-8-sig")
        return preflight(file, chip, *shlex.split(command), cold=cold)
