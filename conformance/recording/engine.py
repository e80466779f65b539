"""One recorded engine run: `python -m conformance.recording.engine RUN`."""

import asyncio
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM
from vllm import LLM, AsyncEngineArgs, SamplingParams, TokensPrompt
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

from conformance.runs import RUNS, Run
from vllm_ascend_mtp.reference import vocabulary
from vllm_ascend_mtp.reference.language import prompt_ids
from vllm_ascend_mtp.reference.quantize import quantize
from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint, write_checkpoint
from vllm_ascend_mtp.tools.demo.families import convert
from vllm_ascend_mtp.tools.demo.hybrid.families import write_family
from vllm_ascend_mtp.tools.demo.hybrid.model import HybridModel
from vllm_ascend_mtp.tools.demo.initial_weights import initialise
from vllm_ascend_mtp.tools.demo.model import DemoModel

MAX_LENGTH = 256
# By prompt length. The longest takes three chunks, and the shortest resembles a verify row.
REQUESTS: dict[int, dict[str, Any]] = {
    150: {"temperature": 0},
    3: {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "seed": 1},
    124: {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    20: {"logprobs": 3, "prompt_logprobs": 2, "top_k": 5},
    21: {"structured_outputs": StructuredOutputsParams(regex="[a-z]{12}")},
    22: {"logit_bias": {7: 2.0}, "bad_words": ["two apples"], "min_tokens": 4},
    23: {"allowed_token_ids": [7, 8, 9], "n": 2},
}


def write_mla_model(directory: Path) -> None:
    """Untrained: which operators run, and on what shapes, does not depend on the weights."""
    model = DemoModel()
    initialise(model)
    write_checkpoint(model, directory)


def write_int8_model(directory: Path, sparse: bool) -> None:
    """Wide enough for the fused prolog, with int4 experts in the MTP layer.

    The first layer's attention stays in bf16, so that it fills an int8 cache without the prolog.
    """
    with tempfile.TemporaryDirectory() as folder:
        write_mla_model(in_bf16 := Path(folder))
        model = Checkpoint.read(in_bf16)
        convert(model, "deepseek-v3-wide")
        if sparse:
            convert(model, "glm-5.2")
        model.write(in_bf16)
        types = {"*.0.self_attn.*": "FLOAT", "*.2.mlp.experts.*": "W4A8_DYNAMIC"}
        quantize(in_bf16, directory, types=types, cache_scales=not sparse)


def write_gqa_model(directory: Path) -> None:
    config = Qwen3Config(
        vocab_size=vocabulary.SIZE,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
    )
    Qwen3ForCausalLM(config).bfloat16().save_pretrained(directory)
    vocabulary.build_tokenizer(MAX_LENGTH).save_pretrained(directory)


def write_hybrid_model(directory: Path) -> None:
    write_family(HybridModel().checkpoint_tensors(), "qwen3.5-moe", directory)


def serve(run: Run, model: Path) -> None:
    profiler = {"profiler": "torch", "torch_profiler_dir": str(model / "traces")}
    options = {
        "worker_cls": "conformance.recording.worker.RecordedWorker",
        "max_model_len": MAX_LENGTH,
        "max_num_seqs": 2,
        "max_num_batched_tokens": 64,
        **({"profiler_config": profiler} if run.profiled else {}),
        **run.options,
    }
    prompts = [TokensPrompt(prompt_token_ids=prompt_ids(length, seed=0)) for length in REQUESTS]
    parameters = [SamplingParams(max_tokens=8, **each) for each in REQUESTS.values()]
    if "data_parallel_size" in options:  # `LLM` would need a program for each rank.
        asyncio.run(
            _serve_on_all_ranks(AsyncEngineArgs(str(model), **options), prompts, parameters)
        )
        return
    engine = LLM(str(model), **options)
    if run.profiled:
        engine.start_profile()
    engine.generate(prompts, parameters)
    if run.profiled:
        engine.stop_profile()
        if not any(model.glob("traces/*_ascend_pt")):  # vLLM only logs a profiler's errors.
            sys.exit("The profiler wrote nothing.")


async def _serve_on_all_ranks(
    arguments: AsyncEngineArgs, prompts: list[TokensPrompt], parameters: list[SamplingParams]
) -> None:
    async def generate(index: int) -> None:
        async for _ in engine.generate(prompts[index], parameters[index], str(index)):
            pass

    engine = AsyncLLM.from_engine_args(arguments)
    try:
        await asyncio.gather(*map(generate, range(len(prompts))))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    chosen = RUNS[sys.argv[1]]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        writers: dict[str, Callable[[Path], None]] = {
            "mla": write_mla_model,
            "gqa": write_gqa_model,
            "hybrid": write_hybrid_model,
            "int8-sparse": partial(write_int8_model, sparse=True),
            "int8-dense": partial(write_int8_model, sparse=False),
        }
        writers[chosen.model](Path(scratch))
        serve(chosen, Path(scratch))
