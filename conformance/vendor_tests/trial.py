"""Runs one test of one operator, and says what it showed."""

import contextlib
import enum
import io
import random
import unittest
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch_npu
from torch.overrides import TorchFunctionMode

from conformance.vendor_tests.checkouts import Absent
from conformance.vendor_tests.planting import Watched
from vllm_ascend_mtp.simulator.rules import ContractError

_MOST_ELEMENTS = 1 << 22
_MOST_PRODUCTS = 1 << 30


class Verdict(enum.Enum):
    AGREES = "agrees"
    DISAGREES = "DISAGREES"
    EXPLAINED = "differs for a known reason"
    BLIND = "passes a planted error too"
    NOT_SIMULATED = "not simulated"
    REFUSED = "refused by a rule"
    TOO_LARGE = "too large"
    BROKEN = "does not run"
    ABSENT = "not in the checkouts"
    IRRELEVANT = "for another chip or operator"


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


class _TooLarge(Exception):
    pass


class _SizeLimit(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul and args[0].numel() * args[1].shape[-1] > _MOST_PRODUCTS:
            raise _TooLarge(f"a product of {list(args[0].shape)} and {list(args[1].shape)}")
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.numel() > _MOST_ELEMENTS:
            raise _TooLarge(f"a tensor of {list(result.shape)}")
        return result


def judge(operator: str, test: Callable[[], None], large: bool) -> Outcome:
    """A pass counts only if the same test fails once the operator's results are made wrong."""
    exported = getattr(torch_npu, operator)
    honest = Watched(exported, operator, planted=False)
    outcome = _run(honest, test, large)
    if outcome.verdict is not Verdict.AGREES:
        return outcome
    if _run(Watched(exported, operator, planted=True), test, large).verdict is Verdict.DISAGREES:
        return outcome
    return Outcome(Verdict.BLIND if honest.answered else Verdict.IRRELEVANT)


def refusal(error: ContractError) -> Outcome:
    unknown = "not simulated" in error.rule
    return Outcome(Verdict.NOT_SIMULATED if unknown else Verdict.REFUSED, error.rule)


def _run(watched: Watched, test: Callable[[], None], large: bool) -> Outcome:
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    try:
        with (
            mock.patch.object(torch_npu, watched.name, watched),
            mock.patch.object(torch.npu.config, "allow_internal_format", True),
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            contextlib.nullcontext() if large else _SizeLimit(),
        ):
            test()
    except Exception as error:
        # A test that expects an error may have wrapped ours in its own.
        return outcome_of(watched.refusal or error)
    return Outcome(Verdict.AGREES)


def outcome_of(error: Exception) -> Outcome:
    text = " ".join(str(error).split())[:200]
    match error:
        case ContractError():
            return refusal(error)
        case AssertionError():
            return Outcome(Verdict.DISAGREES, text)
        case AttributeError() if error.obj is torch_npu:
            return Outcome(Verdict.NOT_SIMULATED, f"torch_npu.{error.name}")
        case _TooLarge():
            return Outcome(Verdict.TOO_LARGE, text)
        case Absent():
            return Outcome(Verdict.ABSENT, text)
        case unittest.SkipTest():
            return Outcome(Verdict.IRRELEVANT)
    return Outcome(Verdict.BROKEN, f"{type(error).__name__}: {text}")
