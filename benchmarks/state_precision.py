"""What a recurrent layer loses by keeping its state in bf16, on the simulator's arithmetic."""

import argparse
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from vllm_ascend_mtp import simulator

WIDTH = 128
JUDGED_TOKENS = 256
# By name, a head's A, which scales its gates, and its typical beta.
HEADS = {
    "A = 8, the mean at initialisation": (8.0, 0.5),
    "A = 0.5, about the least of 32 heads": (0.5, 0.5),
    "A = 0.001": (1e-3, 0.5),
    "A = 0.00001": (1e-5, 0.5),
    "A = 0.001, beta near 0.01": (1e-3, 0.01),
    "A = 0.00001, beta near 0.01": (1e-5, 0.01),
}
# By name, the tokens between two roundings of the recurrent operator. None is the chunked one.
FORMS = {"prefill": None, "decode, 4 tokens a step": 4, "decode, 1 token a step": 1}
_PIECE = 1024

Tokens = dict[str, Tensor]


def _draw(count: int, generator: torch.Generator) -> Tokens:
    """Gates as Qwen3-Next computes them, from normal projections and a `dt_bias` of 1."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(count, len(HEADS), *shape, generator=generator)

    rates, betas = torch.tensor(list(HEADS.values())).T
    return {
        "query": F.normalize(normal(WIDTH), dim=-1).bfloat16(),
        "key": F.normalize(normal(WIDTH), dim=-1).bfloat16(),
        "value": normal(WIDTH).bfloat16(),
        "g": -rates * F.softplus(normal() + 1),
        "beta": (normal() + betas.logit()).sigmoid().bfloat16(),
    }


def _on_device(tokens: Tokens, state: Tensor, step: int | None) -> Tensor:
    """Advances slot 0 of `state`, and returns the outputs."""
    tokens = {name: part.to("npu") for name, part in tokens.items()}
    lengths = torch.tensor([step or len(tokens["g"])], dtype=torch.int32).to("npu")
    options = {"actual_seq_lengths": lengths, "scale": WIDTH**-0.5}
    if step is None:
        out, state[:1] = torch.ops.npu.npu_chunk_gated_delta_rule(
            **tokens, **options, initial_state=state[:1]
        )
        return out.cpu()
    options |= {"state": state, "ssm_state_indices": lengths.new_zeros(step)}
    outs = [
        torch.ops.npu.npu_recurrent_gated_delta_rule(
            **dict(zip(tokens, parts, strict=True)), **options
        )
        for parts in zip(*(part.split(step) for part in tokens.values()), strict=True)
    ]
    return torch.cat(outs).cpu()


@torch.inference_mode()
def errors(lengths: Sequence[int], seed: int = 0) -> Iterator[dict[str, Tensor]]:
    """For each length and form, each head's relative error over the last tokens' outputs."""
    simulator.install()
    generator, exact_state = torch.Generator().manual_seed(seed), None
    shape = len(HEADS), WIDTH, WIDTH
    states = {
        form: torch.zeros(step or 1, *shape, dtype=torch.bfloat16, device="npu")
        for form, step in FORMS.items()
    }
    for start, stop in pairwise([0, *lengths]):
        for _ in range((stop - start) // _PIECE):
            tokens = _draw(_PIECE, generator)
            exact, exact_state = torch_chunk_gated_delta_rule(
                *(part[None].float() for part in tokens.values()),
                initial_state=exact_state,
                output_final_state=True,
            )
            outs = {form: _on_device(tokens, states[form], step) for form, step in FORMS.items()}
        wanted = exact[0, -JUDGED_TOKENS:]
        yield {
            form: (out[-JUDGED_TOKENS:] - wanted).norm(dim=(0, 2)) / wanted.norm(dim=(0, 2))
            for form, out in outs.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[1024, 8192, 65536])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    lengths = sorted(set(arguments.lengths))
    if any(length <= 0 or length % _PIECE for length in lengths):
        parser.error(f"each length must be a positive multiple of {_PIECE}")
    results = list(errors(lengths, arguments.seed))
    rows = [
        [head, *(" / ".join(f"{100 * at[form][i]:.2f}" for at in results) for form in FORMS)]
        for i, head in enumerate(HEADS)
    ]
    print(f"SIMULATED. Error in % after {' / '.join(f'{n:,}' for n in lengths)} tokens")
    print(tabulate(rows, ["Head", *FORMS], tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
