"""`LLM.chat` on one page, counting the engine's steps and the images that it encodes."""

import json
import os
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model, chat, out = sys.argv[1:]
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    llm = LLM(
        model,
        trust_remote_code=True,
        max_model_len=1024,
        max_num_seqs=40,
        speculative_config={"method": "medusa", "num_speculative_tokens": 1},
        compilation_config={"decode_cudagraph_capture_request_sizes": [8]},
    )
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    schedule, steps = scheduler.schedule, []
    scheduler.schedule = lambda *args: steps.append(schedule(*args)) or steps[-1]
    (reply,) = llm.chat(
        json.loads(Path(chat).read_text()), SamplingParams(temperature=0, max_tokens=512)
    )
    counts = {
        "tokens": list(reply.outputs[0].token_ids),
        "steps": sum(step.total_num_scheduled_tokens > 0 for step in steps),
        "encoded_images": sum(len(step.scheduled_encoder_inputs) for step in steps),
    }
    Path(out).write_text(json.dumps(counts))
