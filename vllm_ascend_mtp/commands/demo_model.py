"""`vllm-ascend-mtp demo-model`."""

import argparse
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_ascend_mtp.commands import CommandError

SUMMARY = "train a small DeepSeek-V3 with an MTP layer on the CPU, in a few minutes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", type=Path, help="a new or empty directory")


def run(arguments: argparse.Namespace) -> int:
    with _whole_or_nothing(arguments.directory) as staging:
        # On a busy machine, threads that spin while they wait make training many times slower.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        from vllm_ascend_mtp.reference.checkpoint import write_checkpoint
        from vllm_ascend_mtp.reference.training import train

        write_checkpoint(train(), staging)
    print(f"Saved the demo model in {arguments.directory}")
    return 0


@contextmanager
def _whole_or_nothing(directory: Path) -> Iterator[Path]:
    """Yields a place to write, which one rename turns into `directory` if all goes well."""
    target = directory.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise CommandError(
            f"{directory} exists and is not an empty directory. Remove it or choose another path."
        )
    if target == Path.cwd() or target.is_mount():
        raise CommandError(
            f"{directory} is the working directory or a mount point, which cannot be replaced. "
            f"Choose a path inside it, such as {directory / 'demo'}."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    try:
        # mkdtemp's own directory is private, whatever the umask.
        staging = scratch / target.name
        staging.mkdir()
        yield staging
        staging.replace(target)
    finally:
        shutil.rmtree(scratch)
