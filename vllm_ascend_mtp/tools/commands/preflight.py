"""`vllm-ascend-mtp preflight`."""

import argparse
import json
import math
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import vllm_ascend_mtp
from vllm_ascend_mtp.tools.commands import CommandError
from vllm_ascend_mtp.tools.commands.output import check_writable, reserved_stdout
from vllm_ascend_mtp.tools.preflight.chips import CHIPS, GIB
from vllm_ascend_mtp.tools.preflight.configuration import stage_model
from vllm_ascend_mtp.tools.preflight.options import Options, Prompts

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
    add(
        "--prefill",
        metavar="REQUESTSxTOKENS",
        type=_prompts,
        help="the prompts on each DP rank, like 2x4096 (default: one of the greatest length)",
    )
    add(
        "--acceptance",
        metavar="TOKENS",
        type=_amount,
        help="tokens that a decode step gives a request (default: each draft has a chance of 0.7)",
    )
    load = parser.add_mutually_exclusive_group()
    load.add_argument(
        "--skew",
        metavar="RATIO",
        type=_amount,
        default=1.0,
        help="the load on the busiest rank's experts, over the mean (default: 1)",
    )
    load.add_argument(
        "--expert-load", metavar="FILE", type=Path, help="take the skew from a server's saved load"
    )
    add("--placement", metavar="FILE", type=Path, help="start from this placement of the experts")
    add(
        "--quantize",
        type=str.upper,
        choices=("W8A8", "W4A8"),
        help="try the usual quantized form of a model that has no description file",
    )
    add("--calibration", metavar="FILE", type=Path, help="correct the clock by `doctor --time`")
    add("--trace", metavar="FILE", type=Path, help="write the steps' timelines, for Perfetto")
    add("--random", action="store_true", help="sample at random, not greedily")
    add("--top-p", metavar="P", type=_mass, help="sample at random, within this top-p")
    add("--json", action="store_true", help="print JSON in place of the text")


def run(arguments: argparse.Namespace) -> int:
    chip, trace = CHIPS[arguments.chip], arguments.trace
    if arguments.memory_gib is not None:
        chip = replace(chip, memory_bytes=round(arguments.memory_gib * GIB))
    if trace is not None:
        check_writable("--trace", trace)
    options = Options(
        batches=arguments.batch,
        contexts=arguments.context,
        temperature=float(arguments.random or arguments.top_p is not None),
        top_p=arguments.top_p or 1,
        prefill=arguments.prefill,
        acceptance=arguments.acceptance,
        skew=arguments.skew,
        expert_load=arguments.expert_load,
        placement=arguments.placement,
        recipe=arguments.quantize,
        calibration=arguments.calibration,
    )
    with tempfile.TemporaryDirectory() as folder, reserved_stdout() as out:
        try:
            notes = stage_model(arguments.model, Path(folder))
        except ValueError as error:
            raise CommandError(str(error).removeprefix("vllm-ascend-mtp: ")) from None
        os.environ.update(VLLM_ASCEND_MTP_SIMULATE="1", VLLM_NO_USAGE_STATS="1")
        os.environ.update(VLLM_ASCEND_MTP_SIM_CHIP=chip.device_name)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        vllm_ascend_mtp.register()
        from vllm_ascend_mtp.simulator.clock.trace import write_trace
        from vllm_ascend_mtp.tools.preflight.examination import Examination
        from vllm_ascend_mtp.tools.preflight.report import Report
        from vllm_ascend_mtp.tools.preflight.text import render

        report = Report(arguments.chip, notes=notes)
        examination = Examination(report, chip)
        examination.run(Path(folder), arguments.other_flags, options)
        print(json.dumps(asdict(report), indent=2) if arguments.json else render(report), file=out)
    if trace is not None and examination.timelines:
        write_trace(trace, examination.timelines)
    return 1 if report.problems else 0


def _prompts(text: str) -> Prompts:
    if match := re.fullmatch(r"\s*([1-9]\d*)\s*[xX\u00d7]\s*([1-9]\d*)\s*", text):
        return Prompts(*map(int, match.groups()))
    raise argparse.ArgumentTypeError(f"{text!r} is not requests times tokens, like 2x4096")


def _counts(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    # A leading zero is most likely a thousands separator, as in 4,096.
    if not all(part.isdecimal() and not part.startswith("0") for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive numbers, like 1,16")
    return [int(part) for part in parts]


def _mass(text: str) -> float:
    with suppress(ValueError):
        if 0 < (mass := float(text)) <= 1:
            return mass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1")


def _amount(text: str) -> float:
    try:
        if 1 <= (amount := float(text)) < math.inf:
            return amount
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 1")
