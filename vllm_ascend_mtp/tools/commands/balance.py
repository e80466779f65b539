"""`vllm-ascend-mtp balance`."""

import argparse
from pathlib import Path

from vllm_ascend_mtp.tools.commands import CommandError
from vllm_ascend_mtp.tools.commands.output import check_writable, reserved_stdout

SUMMARY = "plot a server's saved expert load, and write a placement that evens it out"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("load", metavar="LOAD", type=Path, help="the file that load_record_path names")
    add("--output", metavar="FILE", type=Path, help="write the placement")
    add("--plot", metavar="FILE", type=Path, help="draw the load, as SVG")
    add("--ranks", metavar="N", type=_count, help="the EP size (default: the server's)")
    add(
        "--redundant",
        metavar="N",
        type=_count,
        help="redundant experts (default: the server's, and as many more as --ranks needs)",
    )
    add("--older-form", action="store_true", help="write vllm-ascend's older form of file")


def run(arguments: argparse.Namespace) -> int:
    from vllm_ascend_mtp.balance.files import read_load, write_placement
    from vllm_ascend_mtp.balance.placement import balanced, by_rank, imbalance
    from vllm_ascend_mtp.tools.load_plot import plot

    _check_files(arguments)
    try:
        layout, tokens, steps = read_load(arguments.load)
        ranks = layout.ranks if arguments.ranks is None else arguments.ranks
        if ranks < 2:
            raise ValueError(f"Balance needs two or more ranks, and there are {ranks}.")
        slots = layout.slots + -layout.slots % ranks
        if arguments.redundant is not None:
            slots = layout.experts + arguments.redundant
        layout = layout._replace(ranks=ranks, slots=slots)
        layout.check()
    except ValueError as error:
        raise CommandError(error) from None
    if not tokens.any():
        raise CommandError(f"{arguments.load} has counted no token yet. Send the server requests.")
    with reserved_stdout():
        placement = balanced(tokens, layout.in_order(), ranks)
    before, after = (by_rank(tokens, each, ranks) for each in (layout.in_order(), placement))
    print(
        f"{steps:,} steps of {layout.layers} layers, for {layout.experts} experts and "
        f"{slots - layout.experts} redundant ones on {ranks} ranks.\n"
        "The busiest rank's load over the mean:"
    )
    for name, loads in (("in the default order", before), ("with this placement", after)):
        worst = max(map(imbalance, loads))
        print(f"  {name:<22}{imbalance(loads):.2f}, and {worst:.2f} in the worst layer")
    if arguments.output is not None:
        write_placement(arguments.output, placement, layout, arguments.older_form)
    if arguments.plot is not None:
        arguments.plot.write_text(plot(tokens, before, after, layout.target_layers))
    return 0


def _check_files(arguments: argparse.Namespace) -> None:
    taken = {arguments.load.resolve()}
    for option, file in (("--output", arguments.output), ("--plot", arguments.plot)):
        if file is not None:
            check_writable(option, file)
            if file.resolve() in taken:
                raise CommandError(f"{option} {file} would overwrite another of the files given.")
            taken.add(file.resolve())
    if arguments.plot is not None and arguments.plot.suffix.lower() != ".svg":
        raise CommandError(f"The plot is an SVG, so --plot {arguments.plot} must end in .svg.")
    if arguments.older_form and arguments.output is None:
        raise CommandError("--older-form needs --output.")


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)
