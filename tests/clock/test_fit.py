"""The fitter, on made-up rows whose constants are known."""

import random
from dataclasses import replace

import pytest

from benchmarks.fit.fitting import fit_entry, held_out_errors
from benchmarks.fit.rows import Row, read
from vllm_ascend_mtp.simulator.clock.forms import Work

KERNELS = "chip,kernel,core,input_shapes,dtypes,us,source,note\n"


def rows(noise):
    rng, sizes = random.Random(0), [10 ** (3 + n / 5) for n in range(30)]
    times = [(7 + size / 400e3) * (1 + rng.uniform(-noise, noise)) for size in sizes]
    return [
        Row("A3", "index", Work(size), time, "x") for size, time in zip(sizes, times, strict=True)
    ]


def test_it_finds_the_constants_despite_an_outlier():
    noisy = rows(0.03)
    noisy[3] = replace(noisy[3], microseconds=700)
    assert fit_entry(noisy).constants == pytest.approx({"fixed": 7, "gbps": 400}, rel=0.03)


def test_a_held_out_row_never_informs_its_own_price_even_through_its_duplicates():
    odd = Row("A3", "index", Work(5e8), 2 * (7 + 5e8 / 400e3), "x")
    errors = sorted(held_out_errors(rows(0) + [odd] * 100))
    assert sum(error == pytest.approx(0.5, abs=0.01) for error in errors) == 100


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("chip,kernel\n", "lacks the columns"),
        (KERNELS + 'A3,Add,AIV,"8,64;8,64",,-1,x/y,\n', "line 2: a time must be positive"),
    ],
)
def test_a_bad_table_is_named(tmp_path, text, cause):
    (tmp_path / "kernels.csv").write_text(text, encoding="utf-8-sig")
    with pytest.raises(ValueError, match=rf"kernels\.csv.*{cause}"):
        read(tmp_path)
