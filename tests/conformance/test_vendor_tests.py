"""The runner of the vendor's tests, on checkouts that are made up here."""

import csv

import pytest

from conformance.vendor_tests import goldens
from conformance.vendor_tests.__main__ import main
from conformance.vendor_tests.attention_table import TABLE
from conformance.vendor_tests.checkouts import custom_op_test
from conformance.vendor_tests.entries import TEST_FILES, WHY_NONE_CAN_AGREE, called_operators

pytestmark = pytest.mark.simulated

GOLDEN = """
import unittest
import numpy as np
import torch
import torch_npu
from torch_npu.testing.common_utils import SupportedDevices
from torch_npu.testing.testcase import TestCase

def norm(x):
    return torch_npu.npu_rms_norm(x.npu(), torch.ones(x.shape[-1]).npu())[0]

class MadeUp(TestCase):
    def supported_op_exec(self, x, gain):
        inverse = ((x * x).mean(-1, keepdims=True) + 1e-6) ** -0.5
        return x * inverse * gain, inverse
"""
TESTS = """
    @unittest.skip("an old CANN")
    @SupportedDevices(["Ascend910B"])
    def test_right(self):
        self.assertRtolEqual(norm(torch.full((2, 8), 3.0)), torch.ones(2, 8))

    def test_shape_alone(self):
        self.assertEqual(norm(torch.ones(2, 8)).shape, (2, 8))

    @SupportedDevices(["Ascend950"])
    def test_other_chip(self):
        self.fail()

    def test_other_operator(self):
        torch_npu.npu_made_up()

    def test_integers(self):
        with self.assertRaisesRegex(RuntimeError, "the vendor's words"):
            norm(torch.ones(2, 8).int())

    def test_huge(self):
        norm(torch.empty(4096, 4096))

    def test_misspelt(self):
        nrom()
"""
WRONG = """
    def test_wrong(self):
        self.assertRtolEqual(norm(torch.ones(2, 8)), torch.full((2, 8), float("nan")))
"""


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.fixture
def run(tmp_path, capsys):
    def run(tests, *flags, only=("npu_rms_norm",)):
        write(tmp_path / custom_op_test("npu_rms_norm").path, GOLDEN + tests)
        status = main(["--op-plugin", str(tmp_path), *flags, "--only", *only])
        return status, capsys.readouterr().out

    return run


def test_every_operator_that_the_product_calls_has_an_entry():
    tested = {*TEST_FILES, *(case.operator for case in goldens.cases())}
    assert set(called_operators()) == tested | set(WHY_NONE_CAN_AGREE)


def test_operators_are_found_under_any_name_but_not_in_the_simulator(tmp_path):
    write(tmp_path / "layers/a.py", "import torch_npu as vendor\nvendor.npu_a.out()\nvendor.npu.b")
    write(tmp_path / "c.py", "import torch\nf = torch.ops.npu._npu_c")
    write(tmp_path / "simulator/d.py", "import torch_npu\ntorch_npu.npu_d()")
    assert called_operators(tmp_path) == ["_npu_c", "npu_a"]


def test_each_test_gets_its_verdict(run, tmp_path):
    status, out = run(TESTS)
    assert status == 0
    for line in (
        "agrees: test_right",
        "agrees: rms_norm",
        "passes a planted error too: test_shape_alone",
        "not simulated: test_other_operator (torch_npu.npu_made_up)",
        "refused by a rule: test_integers",
        "too large: test_huge",
        "does not run: test_misspelt (NameError",
        "for another chip or operator 1",
    ):
        assert line in out
    assert not list(tmp_path.rglob("*.pyc"))


def test_a_disagreement_fails(run):
    status, out = run(TESTS + WRONG)
    assert status == 1
    assert "FAILED npu_rms_norm: test_wrong disagrees" in out


def test_an_error_planted_in_a_kernel_is_caught(run, monkeypatch):
    from vllm_ascend_mtp.simulator.operators import norms

    right = norms.normalize
    monkeypatch.setattr(norms, "normalize", lambda x, gain, epsilon: right(x, gain, 10 * epsilon))
    status, out = run("")
    assert status == 1
    assert "FAILED npu_rms_norm: rms_norm: disagrees" in out


def test_an_operator_needs_evidence_or_a_reason(run):
    status, out = run("", only=["npu_swiglu", "npu_format_cast"])
    assert status == 1
    assert "FAILED npu_swiglu: no test agrees" in out
    assert "Failures: 1" in out


def test_a_folder_that_is_no_checkout_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--op-plugin", str(tmp_path)])
    assert "is not a checkout of op-plugin" in capsys.readouterr().err


def table_row(name, result, **changes):
    row = {"case_name": name, "expectResult": result, "input_layout": "BSND", "num_heads": 2}
    row |= dict.fromkeys(("num_key_value_heads", "sparse_mode", "block_size"), 0)
    for tensor in "query", "key", "value", "attention_out":
        row |= {f"{tensor}_shape": "1 1 2 128", f"{tensor}_dtype": "BF16", f"{tensor}_format": "ND"}
    for tensor in "pse_shift", "atten_mask", "query_rope", "key_rope", "block_table", "softmax_lse":
        row |= {f"{tensor}_shape": "", f"{tensor}_dtype": "", f"{tensor}_format": "ND"}
    row |= {"actual_seq_lengths_shape": "", "actual_seq_lengths_kv_shape": ""}
    return row | {"softmax_lse_flag": 0} | changes


def test_the_simulator_may_accept_no_invalid_attention_call(run, tmp_path):
    causal = {"sparse_mode": 3, "atten_mask_shape": "2048 2048", "atten_mask_dtype": "INT8"}
    rows = [
        table_row("plain", "SUCCESS"),
        table_row("biased", "SUCCESS", pse_shift_shape="1 2 1 1"),
        table_row("odd_heads", "SUCCESS", num_heads=3),
        table_row("mixed", "FAILED", key_dtype="FLOAT16"),
        table_row("let_through", "FAILED"),
        table_row("refused_by_luck", "FAILED", **causal),
    ]
    write(tmp_path / TABLE.path, "")
    with (tmp_path / TABLE.path).open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    status, out = run("", "--ops-transformer", str(tmp_path), only=())
    assert status == 1
    assert "Valid: agrees 1, not simulated 1, refused by a rule 1" in out
    assert "Invalid: DISAGREES 2, refused by a rule 1" in out
    assert "stricter than CANN: odd_heads" in out
    assert "invalid call let_through" in out
    assert "invalid call refused_by_luck" in out
