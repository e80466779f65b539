"""The `vllm-ascend-mtp` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

from vllm_ascend_mtp.tools.commands import CommandError, balance, demo_model, doctor, preflight

_COMMANDS = {"balance": balance, "demo-model": demo_model, "doctor": doctor, "preflight": preflight}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown and "other_flags" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.other_flags = unknown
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
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


if __name__ == "__main__":
    sys.exit(main())
