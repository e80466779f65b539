"""The generator behind the draw: its statistics, and the doctor's check of a device's integers."""

import numpy as np
import pytest
import torch
from scipy import stats

from vllm_ascend_mtp.sampling.noise import Noise
from vllm_ascend_mtp.tools.doctor.cases.tensors import CASES
from vllm_ascend_mtp.tools.doctor.trial import try_case

SIGNIFICANCE = 1e-4
ITEMS = torch.arange(3 << 15)
SAME = torch.zeros_like(ITEMS)
NOISE = Noise(3, torch.device("cpu"))


def bits(seeds, positions, columns=0):
    """On the host. The doctor's cases below hold the device to the same numbers."""
    parts = map(NOISE.uniform, seeds.split(4096), positions.split(4096))
    return (torch.cat(list(parts)) * 2**24).long().numpy()[:, columns] - 1


def is_even(values, bins):
    return stats.chisquare(np.bincount(values, minlength=bins)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    ("seeds", "positions"),
    [
        pytest.param(SAME, ITEMS, id="first positions"),
        pytest.param(SAME + 42, ITEMS + 1_000_000, id="past a million"),
        pytest.param(SAME - 1, ITEMS * 4096, id="far apart"),
        pytest.param(ITEMS, SAME, id="seeds"),
        pytest.param(ITEMS << 46, SAME + 7, id="high seed bits"),
        pytest.param(-ITEMS, ITEMS, id="opposite steps"),
    ],
)
def test_runs_of_three_are_uniform_and_independent(seeds, positions):
    values = bits(seeds, positions)
    first, second, third = values.reshape(-1, 3).T
    # A generator that is nearly linear has few distinct second differences.
    for each in (values, (second - first) % 2**24, (first - 2 * second + third) % 2**24):
        assert is_even(each >> 12, 4096)
        assert is_even(each % 4096, 4096)
    assert is_even((first >> 20) * 256 + (second >> 20) * 16 + (third >> 20), 4096)


def test_the_numbers_of_one_row_are_independent():
    first, second, third = bits(SAME + 42, ITEMS, slice(None)).T >> 20
    assert is_even(first * 256 + second * 16 + third, 4096)


def test_every_bit_of_the_seed_and_the_position_changes_the_whole_number():
    seeds, positions = ITEMS[:2048] * 0x9E3779B97F4A7, ITEMS[:2048] * 509
    flips = [(seeds ^ (torch.tensor(1) << bit), positions) for bit in range(64)]
    flips += [(seeds, positions ^ (1 << bit)) for bit in range(31)]
    plain = bits(seeds, positions)
    for flipped in flips:
        changed = (bits(*flipped) ^ plain)[:, None] >> np.arange(24) & 1
        # Five standard deviations, since there are 2,280 of these shares.
        assert np.abs(changed.mean(0) - 0.5).max() < 5 * 0.5 / np.sqrt(len(seeds))


def case_named(name):
    return next(case for case in CASES if case.name == name)


@pytest.mark.parametrize("mode", ["acl", "torchair"])
@pytest.mark.parametrize("name", [case.name for case in CASES[:-1]])
def test_the_device_draws_what_the_host_does(name, mode):
    result = try_case(case_named(name), mode)
    assert result.status == "ok", result.detail


@pytest.mark.parametrize(
    ("name", "method", "through"),
    [
        ("random numbers", "__mul__", torch.bfloat16),
        ("random numbers", "__mod__", torch.bfloat16),
        ("sampling", "__mul__", torch.bfloat16),
        ("token counts", "__add__", torch.float32),
        ("token sets as bits", "__and__", torch.float32),
    ],
)
def test_the_doctor_finds_integers_that_go_through_floats(monkeypatch, name, method, through):
    exact = getattr(torch.Tensor, method)

    def inexact(left, right):
        if left.is_cpu or left.dtype not in (torch.int32, torch.int64):
            return exact(left, right)
        result = exact(left.to(through).to(left.dtype), right)
        return result.to(through).to(result.dtype)

    assert try_case(case_named(name)).status == "ok"
    monkeypatch.setattr(torch.Tensor, method, inexact)
    result = try_case(case_named(name))
    assert result.status == "failed"
    assert "is off by" in result.detail
