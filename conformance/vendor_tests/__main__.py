"""Checks the simulator's operators against the vendor's own tests. It runs the checkouts' code."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import torch

from conformance.vendor_tests.checkouts import CUSTOM_OPS, OP_PLUGIN, OPS_TRANSFORMER
from conformance.vendor_tests.entries import called_operators
from vllm_ascend_mtp import simulator

_LANDMARKS = {OP_PLUGIN: CUSTOM_OPS, OPS_TRANSFORMER: "attention/fused_infer_attention_score"}


def main(argv: list[str] | None = None) -> int:
    called = called_operators()
    parser = argparse.ArgumentParser(prog="python -m conformance.vendor_tests", description=__doc__)
    parser.add_argument("--op-plugin", type=Path, required=True, metavar="DIR")
    parser.add_argument("--ops-transformer", type=Path, metavar="DIR")
    parser.add_argument("--only", nargs="*", choices=called, default=called, metavar="OPERATOR")
    parser.add_argument("--large", action="store_true", help="run tests of any size")
    arguments = parser.parse_args(argv)
    named = {OP_PLUGIN: arguments.op_plugin, OPS_TRANSFORMER: arguments.ops_transformer}
    checkouts = {name: root.expanduser().resolve() for name, root in named.items() if root}
    for name, root in checkouts.items():
        if not (root / _LANDMARKS[name]).is_dir():
            parser.error(f"{root} is not a checkout of {name}: it has no {_LANDMARKS[name]}")
    torch.set_num_threads(1)  # A pool of threads would not survive the forks that stand for ranks.
    simulator.install()
    from conformance.vendor_tests.report import report  # It imports the simulator's torch_npu.

    # Some of the vendor's tests make and delete files where they run.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        return report(arguments.only, checkouts, arguments.large)


if __name__ == "__main__":
    sys.exit(main())
