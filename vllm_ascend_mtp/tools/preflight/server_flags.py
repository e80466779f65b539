"""The flags of the API server. Preflight checks them as `vllm serve` does, and starts none."""

from __future__ import annotations

from argparse import Namespace

from vllm.entrypoints.common.cli_args import validate_api_server_args, validate_parsed_serve_args
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager


def check_and_drop_server_flags(given: Namespace) -> None:
    """Flags that need a tokenizer are dropped after the check, because preflight loads none."""
    outputs = given.structured_outputs_config
    outputs.reasoning_parser = given.reasoning_parser or outputs.reasoning_parser
    try:
        if plugin := given.reasoning_parser_plugin or outputs.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(plugin)
        if given.tool_parser_plugin:
            ToolParserManager.import_tool_parser(given.tool_parser_plugin)
        validate_parsed_serve_args(given)
        validate_api_server_args(given)
    except (KeyError, TypeError) as error:
        raise ValueError(*error.args) from None
    given.reasoning_parser = outputs.reasoning_parser = ""
    given.reasoning_config = None
