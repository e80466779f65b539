"""`vllm-ascend-mtp doctor`."""

import argparse
from pathlib import Path

from vllm_ascend_mtp.tools.commands import CommandError
from vllm_ascend_mtp.tools.commands.output import check_writable, reserved_stdout
from vllm_ascend_mtp.tools.doctor import examination, machine, report

SUMMARY = "check this machine's software, and run each operator that the plugin uses"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if any check fails."
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--only",
        metavar="TEXT",
        default="",
        help="run only operator checks with TEXT in their name",
    )
    parser.add_argument(
        "--torchair", action="store_true", help="replay from torchair's graphs, not ACL graphs"
    )
    parser.add_argument(
        "--time",
        metavar="FILE",
        type=Path,
        nargs="?",
        const=Path("calibration.json"),
        help="in place of the operator checks, time each class of kernel, and write FILE for "
        "`preflight --calibration` (default: calibration.json)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.time is not None:
        check_writable("--time", arguments.time)
        if arguments.torchair:
            raise CommandError("--time replays from ACL graphs. Remove --torchair.")
    with reserved_stdout() as out:
        checks = examination.examine(arguments.only, arguments.torchair, arguments.time)
        if arguments.json:
            results = list(checks)
            report.write_json(results, machine.is_simulated(), out)
        else:
            results = report.write_table(checks, out)
    return 0 if report.is_healthy(results) else 1
