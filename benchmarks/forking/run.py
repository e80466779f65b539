"""Parses the page on one engine, in sequence and forked. It takes over the process's simulator."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image

import vllm_ascend_mtp
from benchmarks.forking import checkpoint, page
from vllm_ascend_mtp.reference.parser.tokens import FORKED_PROMPT
from vllm_ascend_mtp.tools.preflight.chips import CHIPS


class Setup(NamedTuple):
    chip: str
    blocks: int
    pages: list[int]
    accepted_length: float
    calibration: Path | None


@dataclass
class Result:
    pages: int
    forked: bool
    drafts: int
    prompt_tokens: int
    output_tokens: int
    steps: int
    eager_steps: int
    ms: float
    eager_ms: float
    error: float


def run(setup: Setup, drafts: int) -> list[Result]:
    chip = CHIPS[setup.chip]
    os.environ.update(VLLM_ASCEND_MTP_SIMULATE="1", VLLM_ASCEND_MTP_SIM_CHIP=chip.device_name)
    os.environ.update(MAX_PATCHES_WITH_RESIZE="true", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update(VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    vllm_ascend_mtp.register()
    from vllm import LLM, SamplingParams

    from benchmarks.forking.engine import ScriptedScheduler, TimedWorker
    from vllm_ascend_mtp.simulator.clock.pricing import chip_of
    from vllm_ascend_mtp.simulator.clock.table import cost_table
    from vllm_ascend_mtp.simulator.shapes import keep_shapes_only
    from vllm_ascend_mtp.tools.timing.calibration import calibrated
    from vllm_ascend_mtp.tools.timing.times import read_times

    broken_rules = keep_shapes_only(chip.memory_bytes)
    TimedWorker.table = cost_table(chip_of(chip.device_name))
    if setup.calibration is not None:
        TimedWorker.table = calibrated(TimedWorker.table, read_times(setup.calibration))
    results = []
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.write(Path(folder))
        head = {"method": "medusa", "num_speculative_tokens": drafts}
        llm = LLM(
            folder,
            trust_remote_code=True,
            load_format="dummy",
            max_model_len=16384,
            max_num_seqs=128,
            max_num_batched_tokens=8192,
            limit_mm_per_prompt={"image": 1},
            speculative_config=head if drafts else None,
            scheduler_cls=ScriptedScheduler,
            worker_cls=f"{TimedWorker.__module__}.{TimedWorker.__name__}",
        )
        shades = iter(range(2**24))  # No page finds another's in a cache.
        for pages in setup.pages:
            for forked in False, True:
                script = page.script(forked, setup.blocks, setup.accepted_length if drafts else 1)
                params = SamplingParams(
                    temperature=0, max_tokens=8000, detokenize=False, extra_args={"script": script}
                )
                steps = TimedWorker.steps = []
                chats = [_chat(next(shades)) for _ in range(pages)]
                replies = llm.chat(chats, params, use_tqdm=False)
                ms, eager = sum(step.ms for step in steps), [s.ms for s in steps if s.is_eager]
                results.append(
                    Result(
                        pages=pages,
                        forked=forked,
                        drafts=drafts,
                        prompt_tokens=len(replies[0].prompt_token_ids),
                        output_tokens=len(replies[0].outputs[0].token_ids),
                        steps=len(steps),
                        eager_steps=len(eager),
                        ms=ms,
                        eager_ms=sum(eager),
                        error=sum(step.ms * step.error for step in steps) / ms,
                    )
                )
    if broken_rules:
        raise broken_rules[0]
    return results


def _chat(shade: int) -> list[dict[str, object]]:
    image = {"type": "image_pil", "image_pil": Image.new("RGB", page.IMAGE_SIZE, shade)}
    content = [image, {"type": "text", "text": FORKED_PROMPT}]
    return [{"role": "system", "content": ""}, {"role": "user", "content": content}]
