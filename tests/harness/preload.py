"""Imported once, by the process that servers and commands are forked from."""

import gc
import importlib

_COMMANDS = "main", "benchmark.main", "launch", "openai", "run_batch", "serve", "snapshot"
_ROUTES = (
    *("openai.chat_completion", "openai.completion", "openai.responses", "openai.decisions"),
    *("anthropic", "cohere", "generate", "generate.structured_decisions", "serve.tokenize"),
    *("scale_out.derender", "scale_out.render", "scale_out.token_in_token_out"),
)
MODULES = (
    *(f"vllm.entrypoints.cli.{command}" for command in _COMMANDS),
    *(f"vllm.entrypoints.{routes}.api_router" for routes in _ROUTES),
    "vllm.entrypoints.launchers.run_batch",
    "vllm.entrypoints.serve.instrumentator.metrics",
    "vllm.compilation.backends",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.deepseek_mtp",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm_ascend_mtp.compat.kernel_table",
    "vllm_ascend_mtp.worker.worker",
    "torch.export._trace",
    "pytest",  # Each fork imports the main module of the process that asked for it.
    "tests.harness.preloaded",
)

gc.disable()
for name in MODULES:
    importlib.import_module(name)
gc.freeze()  # Or each of vLLM's collections at start-up copies the inherited heap.
gc.enable()
