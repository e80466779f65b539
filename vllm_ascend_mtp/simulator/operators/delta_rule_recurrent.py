"""The gated delta rule token by token, over a pool of states with a slot for each token."""

from collections import Counter
from itertools import accumulate

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import BF16, INT32, Contract
from vllm_ascend_mtp.simulator.operators.delta_rule_contract import Tokens, require_given
from vllm_ascend_mtp.simulator.operators.registry import operator

_MOST_TOKENS = 8


@operator(
    "npu_recurrent_gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor(a!) state, *, "
    "Tensor? beta=None, float? scale=None, Tensor? actual_seq_lengths=None, "
    "Tensor? ssm_state_indices=None, Tensor? num_accepted_tokens=None, Tensor? g=None, "
    "Tensor? gk=None) -> Tensor",
    source="CANN ops-transformer, attention/recurrent_gated_delta_rule",
)
def recurrent_gated_delta_rule(
    check: Contract,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None,
    g: Tensor | None,
) -> Tensor:
    require_given(
        check,
        beta=beta,
        scale=scale,
        actual_seq_lengths=actual_seq_lengths,
        ssm_state_indices=ssm_state_indices,
    )
    tokens = Tokens(check, query, key, value, beta, g, actual_seq_lengths)
    state_shape = tokens.check_shapes(most_heads=256, widest_head=512)
    # The kernel of CANN 9.1.0 is given no strides.
    check.tensor("state", state, BF16, (None, *state_shape), contiguous=True)
    check.require(
        len(state) >= len(query),
        "state must have at least T = {} slots, got {}",
        len(query),
        len(state),
    )
    check.tensor("ssm_state_indices", ssm_state_indices, INT32, (len(query),))
    if num_accepted_tokens is not None:
        check.tensor("num_accepted_tokens", num_accepted_tokens, INT32, actual_seq_lengths.shape)
    if check.shapes_only:
        return value.new_empty(value.shape)

    lengths, slots = tokens.read_lengths(_MOST_TOKENS), ssm_state_indices.tolist()
    check.indices("ssm_state_indices", slots, 0, len(state) - 1)
    accepted = [1] * len(lengths) if num_accepted_tokens is None else num_accepted_tokens.tolist()
    for count, length in zip(accepted, lengths, strict=True):
        # The kernel would start from a slot of the neighbouring sequence.
        check.between("num_accepted_tokens, for a sequence of this length,", count, 1, length)
    spans = [range(end - n, end) for end, n in zip(accumulate(lengths), lengths, strict=True)]
    sources = [slots[span[count - 1]] for span, count in zip(spans, accepted, strict=True)]
    out, after = _advance(tokens, scale, state[sources].float(), spans)
    _spoil_races(state, slots, spans, sources, out, after)
    last_writers = {slot: token for token, slot in enumerate(slots)}
    state[list(last_writers)] = after[list(last_writers.values())]
    return out


def _advance(
    tokens: Tokens, scale: float, states: Tensor, spans: list[range]
) -> tuple[Tensor, Tensor]:
    """Each token's output, and the state after it. Within a call the state stays in fp32."""
    query, key, value, beta, gate = tokens.in_fp32()
    query, decay = query * scale, gate.exp()
    out = tokens.value.new_empty(value.shape)
    after = out.new_empty(len(out), *states.shape[1:])
    for step in range(max(map(len, spans))):
        if len(going := [i for i, span in enumerate(spans) if step < len(span)]) < len(spans):
            states, spans = states[going], [spans[i] for i in going]
        at = torch.tensor([span[step] for span in spans])
        keys = key[at].unsqueeze(-2)
        states *= decay[at].unsqueeze(-1)
        correction = (value[at] - (keys @ states.mT).squeeze(-2)) * beta[at]
        states.addcmul_(correction.unsqueeze(-1), keys)
        out[at] = (query[at].unsqueeze(-2) @ states.mT).squeeze(-2).bfloat16()
        after[at] = states.bfloat16()
    return out, after


def _spoil_races(
    state: Tensor,
    slots: list[int],
    spans: list[range],
    sources: list[int],
    out: Tensor,
    after: Tensor,
) -> None:
    """Sequences run on different cores, so a slot that two of them name must not change."""
    named = [{slots[token] for token in span} for span in spans]
    users = Counter(slot for own in named for slot in own)
    shared = [token for token, slot in enumerate(slots) if users[slot] > 1]
    spoiled = {slots[t] for t in shared if not torch.equal(after[t], state[slots[t]])}
    if not spoiled:
        return
    known = 0
    while known < len(spoiled):
        known = len(spoiled)
        for span, source, own in zip(spans, sources, named, strict=True):
            if source in spoiled:
                out[span.start : span.stop] = torch.nan
                spoiled |= own
    after[[token for token, slot in enumerate(slots) if slot in spoiled]] = torch.nan
