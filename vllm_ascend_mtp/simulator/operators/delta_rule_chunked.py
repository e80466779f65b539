"""The gated delta rule over prompts, in chunks of 64 tokens.

CANN's three stages pass their results in bf16, and its matmuls accumulate into bf16 memory. The
same values are rounded here, except that the kernel rounds each quarter of a chunk's inverse.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import BF16, Contract
from vllm_ascend_mtp.simulator.operators.delta_rule_contract import Tokens, require_given
from vllm_ascend_mtp.simulator.operators.registry import operator

CHUNK = 64


class _Chunks(NamedTuple):
    """The terms of each chunk that do not depend on the state, as `[chunks, heads, ...]`."""

    corrections: Tensor
    """What the tokens would write into an empty state."""
    erasing_keys: Tensor
    """Their product with the state is subtracted from `corrections`."""
    reading_queries: Tensor
    scores: Tensor
    writing_keys: Tensor
    decay: Tensor


@operator(
    "npu_chunk_gated_delta_rule(Tensor query, Tensor key, Tensor value, *, Tensor? beta=None, "
    "Tensor? initial_state=None, Tensor? actual_seq_lengths=None, float? scale=None, "
    "Tensor? g=None) -> (Tensor, Tensor)",
    source="CANN ops-transformer, attention/chunk_gated_delta_rule",
)
def chunk_gated_delta_rule(
    check: Contract,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    actual_seq_lengths: Tensor,
    scale: float,
    g: Tensor | None,
) -> tuple[Tensor, Tensor]:
    require_given(
        check,
        beta=beta,
        initial_state=initial_state,
        actual_seq_lengths=actual_seq_lengths,
        scale=scale,
    )
    tokens = Tokens(check, query, key, value, beta, g, actual_seq_lengths)
    state_shape = tokens.check_shapes(most_heads=64, widest_head=128)
    check.tensor("initial_state", initial_state, BF16, (len(actual_seq_lengths), *state_shape))
    if check.shapes_only:
        return value.new_empty(value.shape), initial_state.new_empty(initial_state.shape)

    lengths = tokens.read_lengths(len(query))
    counts = [-(-length // CHUNK) for length in lengths]
    firsts = [0, *accumulate(counts)]
    places = torch.cat([CHUNK * firsts[i] + torch.arange(n) for i, n in enumerate(lengths)])

    def in_chunks(part: Tensor) -> Tensor:
        padded = part.new_zeros(firsts[-1] * CHUNK, *part.shape[1:]).index_copy_(0, places, part)
        return padded.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()

    chunks = _prepare(scale, *map(in_chunks, tokens.in_fp32()))
    states, out = initial_state.float().contiguous(), torch.empty_like(chunks.corrections)
    for step in range(max(counts)):
        going = torch.tensor([i for i, count in enumerate(counts) if step < count])
        at = torch.tensor(firsts)[going] + step
        out[at], states[going] = _advance(_Chunks(*(part[at] for part in chunks)), states[going])
    return out.transpose(1, 2).flatten(0, 1)[places].bfloat16(), states.bfloat16()


def _rounded(values: Tensor) -> Tensor:
    return values.bfloat16().float()


def _prepare(
    scale: float, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, gate: Tensor
) -> _Chunks:
    total = gate.cumsum(2)
    since_start, at_end = total.exp(), total[:, :, -1:]
    # As in the kernel, later tokens are masked before the exponential, so no gate overflows it.
    between = (total - total.mT).tril_().exp_().tril_()
    overlaps = (_rounded(key @ key.mT) * beta * between).tril_(-1)
    inverse = _rounded(
        torch.linalg.solve_triangular(overlaps, torch.eye(CHUNK), upper=False, unitriangular=True)
    )
    return _Chunks(
        corrections=_rounded(inverse @ _rounded(value * beta)),
        erasing_keys=_rounded(inverse @ _rounded(beta * since_start * key)),
        reading_queries=_rounded(query * scale * since_start),
        scores=_rounded(_rounded(query @ key.mT) * scale * between),
        writing_keys=_rounded(key * (at_end - total).exp()),
        decay=at_end.exp(),
    )


def _advance(chunk: _Chunks, state: Tensor) -> tuple[Tensor, Tensor]:
    """One chunk of each sequence: its outputs, and the state after it."""
    corrections = _rounded(chunk.corrections - _rounded(chunk.erasing_keys @ state.mT))
    out = _rounded(chunk.reading_queries @ state.mT) + _rounded(chunk.scores @ corrections)
    written = _rounded(corrections.mT @ chunk.writing_keys)
    return out, _rounded(_rounded(state * chunk.decay) + written)
