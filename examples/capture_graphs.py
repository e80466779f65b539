"""Capture a model's decode graphs, list them, and check their replay against eager execution.

    python examples/capture_graphs.py MODEL --mode torchair --sizes 1 4

The exit status is 1 if the two disagree. Without an NPU, set VLLM_ASCEND_MTP_SIMULATE=1.
"""

import argparse
import random
import sys

from vllm import LLM, CompletionOutput, SamplingParams

from vllm_ascend_mtp.graphs.api import MODES, captured_graphs, eager_decoding, graph_options
from vllm_ascend_mtp.worker import probe

TOKENS = 24
# A compiler may fuse operators, and so round differently.
LOGPROB_TOLERANCE = 0.1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--mode", choices=MODES, default="acl")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 4], help="requests per graph")
    parser.add_argument("--drafts", type=int, default=3, help="MTP draft tokens; 0 for no MTP")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    args = parser.parse_args()
    if min(args.sizes) < 1 or args.drafts < 0:
        parser.error("--sizes must be positive, and --drafts 0 or more")

    mtp = {"method": "mtp", "num_speculative_tokens": args.drafts}
    llm = LLM(
        args.model,
        speculative_config=mtp if args.drafts else None,
        tensor_parallel_size=args.tensor_parallel_size,
        max_num_seqs=max(args.sizes),
        max_model_len=512,
        max_num_batched_tokens=512,
        enable_prefix_caching=False,
        **graph_options(args.mode, args.sizes),
    )
    print_graphs(llm)
    agreed = [replay_matches_eager(llm, size) for size in sorted(set(args.sizes))]
    return 0 if all(agreed) else 1


def print_graphs(llm: LLM) -> None:
    if probe.attached is not None:
        print("The NPU is simulated: these times and sizes say nothing about hardware.")
    print(f"{'graph':<34}{'requests':>9}{'tokens':>8}{'seconds':>9}{'MiB':>8}")
    for graph in captured_graphs(llm):
        print(
            f"{graph.name:<34}{graph.requests:>9}{graph.tokens:>8}"
            f"{graph.seconds:>9.2f}{graph.memory_bytes / 2**20:>8.1f}"
        )


def replay_matches_eager(llm: LLM, requests: int) -> bool:
    rng, vocabulary = random.Random(requests), range(llm.model_config.get_vocab_size())
    prompts = [{"prompt_token_ids": rng.choices(vocabulary, k=16)} for _ in range(requests)]
    greedy = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=1)

    def generate() -> list[CompletionOutput]:
        return [result.outputs[0] for result in llm.generate(prompts, greedy, use_tqdm=False)]

    replayed = generate()
    with eager_decoding(llm):
        eager = generate()
    gaps = [gap for pair in zip(replayed, eager, strict=True) for gap in logprob_gaps(*pair)]
    matches = all(gap <= LOGPROB_TOLERANCE for gap in gaps)
    print(
        f"Batch of {requests}: replay {'matches' if matches else 'DIFFERS FROM'} eager over "
        f"{len(gaps)} tokens; the largest log-probability gap is {max(gaps):.4f}."
    )
    return matches


def logprob_gaps(first: CompletionOutput, second: CompletionOutput) -> list[float]:
    """Up to the first token that differs, where the two must have been nearly tied."""
    gaps = []
    for step, (one, other) in enumerate(zip(first.token_ids, second.token_ids, strict=True)):
        gaps.append(abs(first.logprobs[step][one].logprob - second.logprobs[step][other].logprob))
        if one != other:
            break
    return gaps


if __name__ == "__main__":
    sys.exit(main())
