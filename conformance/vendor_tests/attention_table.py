"""Puts CANN's table of valid and invalid fused-attention calls to the simulator's contract."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch_npu

from conformance.vendor_tests.checkouts import OPS_TRANSFORMER, Source
from conformance.vendor_tests.trial import Outcome, Verdict, refusal
from vllm_ascend_mtp.simulator.rules import ContractError

TABLE = Source(
    OPS_TRANSFORMER,
    "attention/fused_infer_attention_score/tests/ut/op_host/arch22/"
    "test_fused_infer_attention_score_tiling.csv",
)

_DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "FLOAT": torch.float32,
    "FLOAT16": torch.float16,
    "INT8": torch.int8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "UINT8": torch.uint8,
}
_INPUTS = ("query", "key", "value", "query_rope", "key_rope", "atten_mask", "block_table")
_OUTPUTS = ("attention_out", "softmax_lse")
# From the table's names to the operator's.
_LENGTHS = {"actual_seq_lengths": "actual_seq_qlen", "actual_seq_lengths_kv": "actual_seq_kvlen"}
_INTEGERS = {
    "num_heads": "num_query_heads",
    "num_key_value_heads": "num_key_value_heads",
    "sparse_mode": "sparse_mode",
    "block_size": "block_size",
}

Row = dict[str, str]


class Call(NamedTuple):
    name: str
    valid: bool
    outcome: Outcome


def judge_table(file: Path) -> Iterator[Call]:
    with file.open(encoding="utf-8", newline="") as lines:
        for row in csv.DictReader(lines, restval=""):
            valid = {"SUCCESS": True, "FAILED": False}[row["expectResult"]]
            yield Call(row["case_name"], valid, _judge(row, valid))


def _judge(row: Row, valid: bool) -> Outcome:
    if feature := next(_unsimulated(row), None):
        return Outcome(Verdict.NOT_SIMULATED, feature)
    arguments = _arguments(row)
    error = _error(arguments)
    if error is None:
        return Outcome(Verdict.AGREES if valid else Verdict.DISAGREES)
    if not valid and _error(_without_distractions(row, arguments)) is None:
        return Outcome(Verdict.DISAGREES, ", once what is beside its fault is dropped")
    return refusal(error)


def _without_distractions(row: Row, arguments: dict[str, Any]) -> dict[str, Any]:
    """A refusal for another cause would hide whether the simulator knows a row's own fault.

    Many rows carry a sound causal mask that it refuses for their one query, and rows about a
    layout that transposes the output leave that in the query's shape.
    """
    mask = row["sparse_mode"], row["atten_mask_shape"], row["atten_mask_dtype"]
    dropped = {"atten_mask", "sparse_mode"} if mask == ("3", "2048 2048", "INT8") else set()
    if "_" in row["input_layout"] and row["attention_out_shape"] == row["query_shape"]:
        dropped.add("out")
    return {name: value for name, value in arguments.items() if name not in dropped}


def _error(arguments: dict[str, Any]) -> ContractError | None:
    operator = torch_npu.npu_fused_infer_attention_score_v2
    try:
        (operator.out if "out" in arguments else operator)(**arguments)
    except ContractError as error:
        return error
    return None


def _unsimulated(row: Row) -> Iterator[str]:
    for column, shape in row.items():
        name = column.removesuffix("_shape")
        if name == column or not shape:
            continue
        if name not in (*_INPUTS, *_OUTPUTS, *_LENGTHS):
            yield name
        elif "|" in shape:
            yield "a list of tensors"
        elif row[f"{name}_format"] != "ND" or row[f"{name}_dtype"] not in _DTYPES:
            yield f"{name} as {row[f'{name}_dtype']} in {row[f'{name}_format']}"


def _arguments(row: Row) -> dict[str, Any]:
    """Most rows set a precision mode and a window, which the simulator would refuse at sight.

    They are left at their defaults, so that the rest of each row is put to the rules.
    """
    return {
        **{name: _tensor(row, name) for name in _INPUTS if row[f"{name}_shape"]},
        **{ours: _lengths(row, theirs) for theirs, ours in _LENGTHS.items()},
        **{ours: int(float(row[theirs])) for theirs, ours in _INTEGERS.items()},
        "input_layout": row["input_layout"],
        "return_softmax_lse": row["softmax_lse_flag"].lower() in ("1", "true"),
        "out": [_tensor(row, name) for name in _OUTPUTS],
    }


def _tensor(row: Row, name: str) -> torch.Tensor:
    shape = _integers(row[f"{name}_shape"]) or [0]
    return torch.empty(shape, dtype=_DTYPES[row[f"{name}_dtype"] or "FLOAT"], device="meta")


def _lengths(row: Row, name: str) -> list[int] | None:
    """Older tables give a list's size and no values."""
    if not row[f"{name}_shape"]:
        return None
    return _integers(row.get(f"{name}_data", "")) or [0] * _integers(row[f"{name}_shape"])[0]


def _integers(text: str) -> list[int]:
    return [int(float(word)) for word in text.split()]  # Older tables write some as 4.0.
