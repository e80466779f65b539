"""The gated delta rule of recurrent layers: by token over a pool of states, and by chunk."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.kernel_check.plain import delta_rule
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, half

_KEY_HEADS, _HEADS, _WIDTH, _ROWS = 2, 4, 128, 4
_BY_TOKEN = "query", "key", "value", "g", "beta"
# These lengths end before, at and after a chunk boundary.
_PROMPTS = [150, 1, 64, 65]


def _tokens(lengths: list[int], steepest: float) -> Inputs:
    count = sum(lengths)
    query, key = F.normalize(torch.randn(2, count, _KEY_HEADS, _WIDTH), dim=-1).bfloat16()
    return {
        "query": query,
        "key": key,
        "value": half(count, _HEADS, _WIDTH),
        "g": -steepest * torch.rand(count, _HEADS) ** 4,
        "beta": torch.rand(count, _HEADS).bfloat16(),
        "actual_seq_lengths": torch.tensor(lengths, dtype=torch.int32),
    }


def _states(count: int) -> Tensor:
    return half(count, _HEADS, _WIDTH, _WIDTH) / 8


def _spans(inputs: Inputs) -> list[slice]:
    ends = accumulate(inputs["actual_seq_lengths"].tolist(), initial=0)
    return [slice(*span) for span in pairwise(ends)]


def _by_token(width: int) -> Case:
    def inputs(trial: int) -> Inputs:
        """The last two rows are padding, which names slot 0 and must leave it as it is."""
        tokens, real = _tokens([width] * _ROWS, steepest=2), 2 * width
        slots = 1 + torch.randperm(_ROWS * width, dtype=torch.int32)
        slots[real:] = tokens["g"][real:] = tokens["beta"][real:] = 0
        return tokens | {
            "state": _states(1 + _ROWS * width),
            "ssm_state_indices": slots,
            "num_accepted_tokens": 1 + (trial - torch.arange(_ROWS, dtype=torch.int32)) % width,
        }

    def run(**inputs: Tensor) -> Outputs:
        out = torch_npu.npu_recurrent_gated_delta_rule(**inputs, scale=_WIDTH**-0.5)
        return out, inputs["state"]

    def reference(state: Tensor, ssm_state_indices: Tensor, **inputs: Tensor) -> Outputs:
        outs = []
        for span, accepted in zip(_spans(inputs), inputs["num_accepted_tokens"], strict=True):
            slots = ssm_state_indices[span].tolist()
            steps = delta_rule(state[slots[accepted - 1]], *(inputs[n][span] for n in _BY_TOKEN))
            for slot, (out, after) in zip(slots, steps, strict=True):
                state[slot] = after
                outs.append(out)
        return torch.stack(outs), state

    return Case(f"delta rule by token, {_ROWS} x {width}", inputs, run, reference, ("acl",))


def _by_chunk(steepest: float) -> Case:
    """The vendor's page promises gates down to -1, and checkpoints give far steeper ones."""

    def inputs(_: int) -> Inputs:
        return _tokens(_PROMPTS, steepest) | {"initial_state": _states(len(_PROMPTS))}

    def run(**inputs: Tensor) -> Outputs:
        return torch_npu.npu_chunk_gated_delta_rule(**inputs, scale=_WIDTH**-0.5)

    def reference(initial_state: Tensor, **inputs: Tensor) -> Outputs:
        outs, finals = [], torch.empty_like(initial_state)
        for i, span in enumerate(_spans(inputs)):
            for out, after in delta_rule(initial_state[i], *(inputs[n][span] for n in _BY_TOKEN)):
                finals[i] = after
                outs.append(out)
        return torch.stack(outs), finals

    return Case(f"delta rule by chunk, gates down to -{steepest}", inputs, run, reference, ())


CASES = [*map(_by_token, (1, 4, 8)), *map(_by_chunk, (0.1, 30))]
