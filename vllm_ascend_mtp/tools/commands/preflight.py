"""`vllm-ascend-mtp preflight`."""

import argparse
import json
import math
import os
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import vllm_ascend_mtp
from vllm_ascend_mtp.tools.commands import CommandError
from vllm_ascend_mtp.tools.commands.output import standard_output_to_ourselves
from vllm_ascend_mtp.tools.preflight.chips import CHIPS, GIB
from vllm_ascend_mtp.tools.preflight.configuration import stage_model
from vllm_ascend_mtp.tools.preflight.report import Report
from vllm_ascend_mtp.tools.preflight.text import render

SUMMARY = "check a model and a layout without weights or an NPU, by running one rank on shapes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Other flags after MODEL are `vllm serve`'s. Exits with 1 if it finds a problem."
    )
    parser.allow_abbrev = False
    parser.set_defaults(other_flags=[])
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a config.json, or a directory that holds one")
    add("--chip", required=True, type=str.upper, choices=CHIPS, help="the family of the NPUs")
    add("--memory-gib", metavar="GIB", type=_amount, help="a rank's memory (default: about 61)")
    add(
        "--batch",
        metavar="N,...",
        type=_counts,
        default=[],
        help="requests on each DP rank in the decode steps (default: the most that can run)",
    )
    add(
        "--context",
        metavar="N,...",
        type=_counts,
        default=[],
        help="each request's tokens in the decode steps (default: 4096)",
    )
    add("--random", action="store_true", help="sample at random, not greedily")
    add("--json", action="store_true", help="print JSON in place of the text")


def run(arguments: argparse.Namespace) -> int:
    chip = CHIPS[arguments.chip]
    if arguments.memory_gib is not None:
        chip = replace(chip, memory_bytes=round(arguments.memory_gib * GIB))
    with tempfile.TemporaryDirectory() as folder, standard_output_to_ourselves() as out:
        try:
            report = Report(arguments.chip, notes=stage_model(arguments.model, Path(folder)))
        except ValueError as error:
            raise CommandError(error) from None
        os.environ.update(VLLM_ASCEND_MTP_SIMULATE="1", VLLM_NO_USAGE_STATS="1")
        os.environ.update(VLLM_ASCEND_MTP_SIM_CHIP=chip.device_name)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        vllm_ascend_mtp.register()
        from vllm_ascend_mtp.tools.preflight.examination import Examination, Load

        load = Load(arguments.batch, arguments.context, temperature=float(arguments.random))
        Examination(report, chip).run(Path(folder), arguments.other_flags, load)
        print(json.dumps(asdict(report), indent=2) if arguments.json else render(report), file=out)
    return 1 if report.problems else 0


def _counts(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    # A leading zero is most likely a thousands separator, as in 4,096.
    if not all(part.isdecimal() and not part.startswith("0") for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive numbers, like 1,16")
    return [int(part) for part in parts]


def _amount(text: str) -> float:
    try:
        if 1 <= (amount := float(text)) < math.inf:
            return amount
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 1")
