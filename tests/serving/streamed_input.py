"""Sessions that send their prompts in pieces, which only `AsyncLLM` can do.

Each piece continues the story from the last token that the session was given. vLLM discards that
token, so the piece starts with it.
"""

import asyncio
import json
import sys
from pathlib import Path

from vllm import AsyncEngineArgs, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_ascend_mtp.reference.language import prompt_ids

SESSIONS = 3
# The tokens that a turn generates, and those that the next piece adds. Turns end on every draft.
TURNS = [(tokens, added) for added in (1, 2, 9) for tokens in (5, 6, 7, 8)]


def greedy(tokens, **more):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **more)


async def session(engine, prompt, name):
    """`(context, output)` for each turn, or the message that refuses the session."""
    whole = greedy(sum(map(sum, TURNS)), output_kind=RequestOutputKind.FINAL_ONLY)
    (reply,) = [each async for each in engine.generate(prompt, whole, f"{name}-whole")]
    story = [*prompt, *reply.outputs[0].token_ids]
    turns, ended = [], asyncio.Queue()

    async def pieces():
        context, piece = [], prompt
        for tokens, added in TURNS:
            context += piece
            turns.append((list(context), []))
            yield StreamingInput(piece, greedy(tokens, output_kind=RequestOutputKind.DELTA))
            await ended.get()
            context += turns[-1][1][:-1]
            piece = story[len(context) : len(context) + added]

    streamed = greedy(1, output_kind=RequestOutputKind.DELTA)
    try:
        async for output in engine.generate(pieces(), streamed, name):
            for completion in output.outputs:
                turns[-1][1].extend(completion.token_ids)
                if completion.finish_reason:
                    ended.put_nowait(None)
    except VLLMValidationError as error:
        return str(error)
    return turns


async def main(model, out, overrides="{}"):
    arguments = AsyncEngineArgs(
        model,
        hf_overrides=json.loads(overrides),
        max_num_seqs=4,
        max_model_len=1024,
        max_num_batched_tokens=256,
        speculative_config={"method": "mtp", "num_speculative_tokens": 3},
        compilation_config={"decode_cudagraph_capture_request_sizes": [4]},
    )
    engine = AsyncLLM.from_engine_args(arguments)
    try:
        prompts = {str(seed): prompt_ids(40 + 31 * seed, seed) for seed in range(SESSIONS)}
        *others, last = (session(engine, prompt, name) for name, prompt in prompts.items())
        Path(out).write_text(json.dumps([*await asyncio.gather(*others), await last]))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
