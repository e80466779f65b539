"""`vllm-ascend-mtp doctor`."""

import argparse

from vllm_ascend_mtp.tools.commands.output import standard_output_to_ourselves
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


def run(arguments: argparse.Namespace) -> int:
    with standard_output_to_ourselves() as out:
        checks = examination.examine(arguments.only, arguments.torchair)
        if arguments.json:
            results = list(checks)
            report.write_json(results, machine.is_simulated(), out)
        else:
            results = report.write_table(checks, out)
    return 0 if report.is_healthy(results) else 1
