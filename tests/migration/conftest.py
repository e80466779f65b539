import logging
import os
import shlex

import pytest


@pytest.fixture(scope="session")
def configure():
    """As far as `vllm serve` goes before it starts a process."""
    # pytest may read this file before the platform has been chosen.
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
    from vllm.entrypoints.common.cli_args import validate_api_server_args
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser())

    def configure(model, command, **process):
        arguments = parser.parse_args([str(model), *shlex.split(command)])
        arguments.model = arguments.model_tag
        validate_parsed_serve_args(arguments)
        validate_api_server_args(arguments)
        engine = AsyncEngineArgs.from_cli_args(arguments)
        vars(engine).update(process)
        return engine.create_engine_config(UsageContext.OPENAI_API_SERVER, arguments.headless)

    return configure


@pytest.fixture
def said(caplog, monkeypatch):
    """The plugin's log. A test's environment is its own."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    logger = logging.getLogger("vllm.ascend_mtp")
    logger.addHandler(caplog.handler)
    monkeypatch.setattr(logger, "propagate", False)
    yield caplog
    logger.removeHandler(caplog.handler)
