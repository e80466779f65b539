"""The gated delta rule, token by token and in chunks."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from conformance.vendor_tests.checkouts import OPS_TRANSFORMER, Source, custom_op_test
from conformance.vendor_tests.goldens.case import assert_near, bf16, golden, simulate

_RECURRENT, _CHUNKED = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
_CANN_TESTS = "attention/chunk_gated_delta_rule/tests/pytest/chunk_gated_delta_rule"
_KEY_HEADS, _HEADS, _WIDTH = 2, 4, 128
_PROMPTS = [200, 1, 64, 65]
_GATES = {"gentle_gates": {"steepest": 0.05}, "steep_gates": {"steepest": 30.0}}


def _tokens(lengths: list[int], steepest: float) -> dict[str, Any]:
    count = sum(lengths)
    query, key = F.normalize(torch.randn(2, count, _KEY_HEADS, _WIDTH), dim=-1).bfloat16()
    return {
        "query": query,
        "key": key,
        "value": bf16(count, _HEADS, _WIDTH),
        "beta": torch.rand(count, _HEADS).bfloat16(),
        "g": -steepest * torch.rand(count, _HEADS) ** 4,
        "scale": _WIDTH**-0.5,
        "actual_seq_lengths": torch.tensor(lengths).int(),
    }


@golden(
    _RECURRENT,
    custom_op_test(_RECURRENT),
    one_token={"lengths": [1, 1, 1], "accepted": None},
    drafts={"lengths": [4, 8, 1], "accepted": [2, 8, 1]},
)
def recurrent(vendor: ModuleType, lengths: list[int], accepted: list[int] | None) -> None:
    call = _tokens(lengths, steepest=3.0) | {
        "ssm_state_indices": torch.randperm(16)[: sum(lengths)].int(),
        "num_accepted_tokens": None if accepted is None else torch.tensor(accepted).int(),
    }
    before = bf16(16, _HEADS, _WIDTH, _WIDTH)
    out, after = vendor.genrate_input(**call, state=before)
    assert_near(simulate(_RECURRENT, **call, state=(ours := before.npu())), out)
    assert_near(ours, after)


@golden(_CHUNKED, Source(OPS_TRANSFORMER, f"{_CANN_TESTS}_benchmark.py"), **_GATES)
def chunked_in_bf16(cann: ModuleType, steepest: float) -> None:
    """CANN's model of the kernel's own roundings."""
    call = _tokens(_PROMPTS, steepest)
    call["initial_state"] = bf16(len(_PROMPTS), _HEADS, _WIDTH, _WIDTH, spread=0.1)
    expected = cann.chunk_gdn_benchmark_opt(**call)
    for ours, theirs in zip(simulate(_CHUNKED, **call), expected, strict=True):
        assert_near(ours, theirs)
