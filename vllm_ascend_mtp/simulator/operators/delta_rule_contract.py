"""The input checks that the two operators of the gated delta rule share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import BF16, FP32, INT32, Contract

# A unit vector that was scaled in bf16 may slightly exceed 1 through rounding.
_LARGEST_NORMALISED = 1 + 2**-6


def require_given(check: Contract, **arguments: Any) -> None:
    """The schemas let these be None, and the binding or aclnn then refuses the call."""
    for name, value in arguments.items():
        if value is None:
            raise check.error(f"{name} must be given")


@dataclass
class Tokens:
    """One call's inputs by token, under the names of the schemas."""

    check: Contract
    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor
    g: Tensor | None
    actual_seq_lengths: Tensor

    def check_shapes(self, most_heads: int, widest_head: int) -> tuple[int, int, int]:
        """Returns the shape of one sequence's state."""
        check = self.check
        check.tensor("query", self.query, BF16, (None, None, None), nonempty=True)
        tokens, key_heads, key_width = self.query.shape
        check.tensor("key", self.key, BF16, self.query.shape)
        check.tensor("value", self.value, BF16, (tokens, None, None), nonempty=True)
        _, heads, value_width = self.value.shape
        check.between("the number of value heads", heads, 1, most_heads)
        check.require(
            heads % key_heads == 0,
            "the {} key heads must divide the value heads, got {}",
            key_heads,
            heads,
        )
        check.between("the size of a key head", key_width, 1, widest_head)
        check.between("the size of a value head", value_width, 1, widest_head)
        check.tensor("beta", self.beta, BF16, (tokens, heads))
        if self.g is not None:
            check.tensor("g", self.g, FP32, (tokens, heads))
        check.tensor("actual_seq_lengths", self.actual_seq_lengths, INT32, (None,), nonempty=True)
        return heads, value_width, key_width

    def read_lengths(self, longest: int) -> list[int]:
        lengths: list[int] = self.actual_seq_lengths.tolist()
        self.check.indices("actual_seq_lengths", lengths, 1, longest)
        self.check.require(
            sum(lengths) == len(self.query),
            "actual_seq_lengths must add up to T = {}, got {}",
            len(self.query),
            sum(lengths),
        )
        return lengths

    def in_fp32(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Query, key, value, beta and gate, each as `[tokens, value heads, width]`."""
        self._check_values()
        group = self.value.shape[1] // self.key.shape[1]
        query, key = (part.float().repeat_interleave(group, 1) for part in (self.query, self.key))
        beta = self.beta.float().unsqueeze(-1)
        gate = torch.zeros_like(beta) if self.g is None else self.g.unsqueeze(-1)
        return query, key, self.value.float(), beta, gate

    def _check_values(self) -> None:
        """NaN is allowed, because padding may hold it and it affects only its own sequence."""
        check = self.check
        for name, part in (("query", self.query), ("key", self.key)):
            stray = part.abs() > _LARGEST_NORMALISED
            check.require(not stray.any(), "{} must be normalised, got a value beyond 1", name)
        check.require(not ((self.beta < 0) | (self.beta > 1)).any(), "beta must be in 0..1")
        check.require(
            self.g is None or not (self.g > 0).any(),
            "g is the logarithm of a decay, and must not be positive",
        )
