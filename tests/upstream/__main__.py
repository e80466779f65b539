"""Runs vLLM's own tests against the plugin, on the simulator. See docs/vllm-tests.md."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.server import ENVIRONMENT, FORKED_ENGINE, ROOT

HUB_NAME = re.compile(r'"(\w[\w-]*/\w[\w.-]*)"')


def lay_out(folder: Path, source: Path, files: set[str]) -> None:
    """vLLM's tests without its source, and a link to `model` for each model that they name."""
    shutil.copytree(source / "tests", folder / "tests")
    (folder / "examples").symlink_to(source / "examples")
    (folder / "pyproject.toml").symlink_to(source / "pyproject.toml")
    for ours in "tests/harness", "tests/upstream", "vllm_ascend_mtp", "csrc":
        (folder / ours).symlink_to(ROOT / ours)
    # A test may import its model's name from the files beside it.
    beside = {each for file in files for each in (source / file).parent.glob("*.py")}
    for name in {name for file in beside for name in HUB_NAME.findall(file.read_text())}:
        if not (folder / name.partition("/")[0]).is_symlink() and not (folder / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(folder / "model")


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m tests.upstream",
        description=__doc__,
        epilog="Other arguments go to pytest. Give test files relative to the source.",
        allow_abbrev=False,
    )
    parser.add_argument("source", type=Path, help="a checkout of vLLM, or its unpacked sdist")
    parser.add_argument(
        "--model", type=Path, help="a checkpoint's folder, in place of the stand-in"
    )
    options, rest = parser.parse_known_args()
    source = options.source.resolve()
    files = {argument.partition("::")[0] for argument in rest}
    files = {file for file in files if file.startswith("tests/") and (source / file).is_file()}
    if not files:
        parser.error(f"name at least one test file of {source}")
    environment = os.environ | ENVIRONMENT | FORKED_ENGINE | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "tests.upstream.plugin"]
    with tempfile.TemporaryDirectory() as folder:
        lay_out(Path(folder), source, files)
        if options.model:
            Path(folder, "model").symlink_to(options.model.resolve())
        return subprocess.run([*command, *rest], cwd=folder, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
