"""The subcommands of `vllm-ascend-mtp`. Each has a `SUMMARY`, `add_arguments` and `run`.

torch takes seconds to import, and help or a refusal should not wait for it.
"""


class CommandError(Exception):
    """A failure that the user can fix, shown without a traceback."""
