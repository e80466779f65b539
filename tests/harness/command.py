"""A command line, taken as far as `vllm serve` goes before it starts a process."""

from functools import cache

from vllm import AsyncEngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.common.cli_args import validate_api_server_args
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.harness.preloaded import inspect_models_in_process

inspect_models_in_process()


@cache
def _parser():
    return make_arg_parser(FlexibleArgumentParser())


def config_of(model, *flags, **process):
    arguments = _parser().parse_args([str(model), *map(str, flags)])
    arguments.model = arguments.model_tag
    validate_parsed_serve_args(arguments)
    validate_api_server_args(arguments)
    engine = AsyncEngineArgs.from_cli_args(arguments)
    vars(engine).update(process)
    return engine.create_engine_config(UsageContext.OPENAI_API_SERVER, arguments.headless)
