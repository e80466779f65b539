"""The `vllm-ascend-mtp` command."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from vllm_ascend_mtp.doctor import examination, machine, report


class CommandError(Exception):
    """A failure that the user can fix, shown without a traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # SIGTERM unwinds as Ctrl-C does, so that a command can clean up.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return arguments.run(arguments)
    except (CommandError, OSError) as error:
        print(f"vllm-ascend-mtp: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend-mtp", description="Tools that come with the Ascend MTP plugin for vLLM."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "train a small DeepSeek-V3 with an MTP layer on the CPU, in about two minutes"
    demo_model = commands.add_parser("demo-model", help=summary, description=summary)
    demo_model.add_argument("directory", metavar="DIR", type=Path, help="a new or empty directory")
    demo_model.set_defaults(run=_demo_model)

    summary = "check this machine's software, and run each operator that the plugin uses"
    doctor = commands.add_parser(
        "doctor", help=summary, description=summary, epilog="Exits with 1 if any check fails."
    )
    doctor.add_argument("--json", action="store_true", help="print JSON in place of the table")
    doctor.add_argument(
        "--only",
        metavar="TEXT",
        default="",
        help="run only operator checks with TEXT in their name",
    )
    doctor.add_argument(
        "--torchair", action="store_true", help="replay from torchair's graphs, not ACL graphs"
    )
    doctor.set_defaults(run=_doctor)
    return parser


def _doctor(arguments: argparse.Namespace) -> int:
    with _standard_output_to_ourselves() as out:
        checks = examination.examine(arguments.only, arguments.torchair)
        if arguments.json:
            results = list(checks)
            report.write_json(results, machine.is_simulated(), out)
        else:
            results = report.write_table(checks, out)
    return 0 if report.is_healthy(results) else 1


@contextmanager
def _standard_output_to_ourselves() -> Iterator[TextIO]:
    """vLLM and CANN log to standard output. Meanwhile theirs goes to standard error."""
    with os.fdopen(os.dup(1), "w") as ours:
        os.dup2(2, 1)
        try:
            yield ours
        finally:
            sys.stdout.flush()
            os.dup2(ours.fileno(), 1)


def _demo_model(arguments: argparse.Namespace) -> int:
    with _whole_or_nothing(arguments.directory) as staging:
        # On a busy machine, threads that spin while they wait make training many times slower.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        # torch takes seconds to import, and a refusal should not wait for it.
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


if __name__ == "__main__":
    sys.exit(main())
