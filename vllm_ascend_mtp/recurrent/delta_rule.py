"""The short convolution and the gated delta rule, on one layer's slots."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.recurrent.plan import Sequences
from vllm_ascend_mtp.recurrent.store import Store

# The chunked kernel subtracts cumulative sums of gates, and very large gates would cost precision.
# A state that decays by this much is effectively zero anyway.
_STRONGEST_DECAY = -30.0


class Inputs(NamedTuple):
    """Each is `[tokens, heads, ...]`. Queries and keys have unit length."""

    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor
    g: Tensor
    """The logarithm of the state's decay, in fp32."""


def convolve(tokens: Tensor, kernel: Tensor, windows: Store, part: Sequences, layer: int) -> Tensor:
    """`[tokens, channels]` by a `[taps, channels]` kernel, then SiLU. It stores the new windows."""
    inputs = torch.cat([windows.read(part.sources[layer]).flatten(0, 1), tokens])
    windows.write(part.window_places[layer], inputs.index_select(0, part.kept))
    taps = inputs.index_select(0, part.taps).view(len(kernel), *tokens.shape)
    return F.silu(taps.mul_(kernel[:, None]).sum(0))


def over_rows(inputs: Inputs, states: Store, part: Sequences, layer: int) -> Tensor:
    """Stores the state after every token. A row starts from the slot of its last token."""
    return torch_npu.npu_recurrent_gated_delta_rule(
        *inputs[:3],
        states.array,
        beta=inputs.beta,
        g=inputs.g,
        scale=inputs.query.shape[-1] ** -0.5,
        actual_seq_lengths=part.lengths,
        ssm_state_indices=part.targets[layer],
        num_accepted_tokens=part.lengths,
    )


def over_prompts(inputs: Inputs, states: Store, part: Sequences, layer: int) -> Tensor:
    """Stores the state after each sequence's last token."""
    out, final = torch_npu.npu_chunk_gated_delta_rule(
        *inputs[:3],
        beta=inputs.beta,
        g=inputs.g.clamp(min=_STRONGEST_DECAY),
        scale=inputs.query.shape[-1] ** -0.5,
        actual_seq_lengths=part.lengths,
        initial_state=states.read(part.sources[layer]),
    )
    states.write(states.places(part.targets[layer]), final)
    return out
