"""The doctor finds the ways in which a device might differ from the simulator."""

import pytest
import torch
import torch_npu

from vllm_ascend_mtp.tools.doctor import capacity
from vllm_ascend_mtp.tools.doctor.cases import CASES
from vllm_ascend_mtp.tools.doctor.trial import try_case

ATTENTION = "npu_fused_infer_attention_score_v2"


def result_of(name):
    (case,) = (case for case in CASES if case.name == name)
    return try_case(case)


@pytest.fixture
def tamper(monkeypatch):
    """Has `change` rewrite an operator's arguments, in its plain form or else in `.out`."""

    def install(name, change, only_out=False):
        operator = getattr(torch_npu, name)

        def changed(function):
            def call(*args, **kwargs):
                args = list(args)
                change(args, kwargs)
                return function(*args, **kwargs)

            return call

        faulty = (lambda **kwargs: operator(**kwargs)) if only_out else changed(operator)
        if name == ATTENTION:
            faulty.out = changed(operator.out)
        monkeypatch.setattr(torch_npu, name, faulty)

    return install


def ignore_mask_past_512(_, kwargs):
    kwargs["atten_mask"] = kwargs["atten_mask"] & (torch.arange(768, device="npu") < 512)


def reject_mask(*_):
    raise RuntimeError("call aclnnFusedInferAttentionScoreV4 failed,\n  error code is 561002")


@pytest.mark.parametrize("model", ["MLA", "GQA"])
@pytest.mark.parametrize(
    ("fault", "detail"),
    [(ignore_mask_past_512, "is off by"), (reject_mask, "failed, error code is 561002")],
)
def test_a_mask_that_is_ignored_or_rejected(tamper, model, fault, detail):
    tamper(ATTENTION, fault)
    result = result_of(f"{model} decode, masked, 1 x 1")
    assert result.status == "failed"
    assert detail in result.detail
    assert '"lengths": "exact"' in result.remedy


@pytest.mark.parametrize("model", ["MLA", "GQA"])
def test_a_causal_diagonal_that_is_one_short(tamper, model):
    def shorten(_, kwargs):
        kwargs["actual_seq_kvlen"] = [length - 1 for length in kwargs["actual_seq_kvlen"]]

    tamper(ATTENTION, shorten)
    assert "is off by" in result_of(f"{model} decode, causal, 3 x 4").detail


@pytest.mark.parametrize("form", ["masked", "causal"])
@pytest.mark.parametrize("updates_that_work", [0, 1])
def test_an_update_that_keeps_the_old_lengths(tamper, form, updates_that_work):
    accepted = []

    def keep(_, kwargs):
        if len(accepted) <= updates_that_work:
            accepted.append(kwargs["actual_seq_kvlen"])
        kwargs["actual_seq_kvlen"] = accepted[-1]

    tamper(ATTENTION, keep, only_out=True)
    assert result_of(f"GQA decode, {form}, 3 x 4").detail.startswith("replayed: result 0 is off")


def test_a_padding_token_that_is_written_to_the_cache(tamper):
    def wrap_around(args, _):
        args[4] = args[4].clone()
        args[4][1:2] = 1023

    tamper("npu_scatter_pa_kv_cache", wrap_around)
    assert "is off by" in result_of("GQA cache write, with slot -1").detail


def test_a_merge_of_empty_parts_that_gives_nan(tamper):
    def to_infinity(args, _):
        args[0] = [lse.masked_fill(lse < -1e20, -torch.inf) for lse in args[0]]

    tamper("npu_attention_update", to_infinity)
    assert "is off by nan" in result_of("merge of partial attention, 128 wide").detail


def test_another_ranks_expert_that_is_counted(tamper):
    def first_row_for_none(args, _):
        args[5] = args[5].clamp(min=0)

    tamper("npu_moe_finalize_routing", first_row_for_none)
    assert "is off by" in result_of("experts, some on this rank").detail


def test_a_recurrent_step_that_ignores_the_accepted_count(tamper):
    tamper("npu_recurrent_gated_delta_rule", lambda _, kwargs: kwargs.pop("num_accepted_tokens"))
    assert "is off by" in result_of("delta rule by token, 4 x 4").detail


def test_chunks_that_are_right_only_for_the_gates_on_the_vendors_page(tamper):
    def clamp(_, kwargs):
        kwargs["g"] = kwargs["g"].clamp(min=-1)

    tamper("npu_chunk_gated_delta_rule", clamp)
    assert result_of("delta rule by chunk, gates down to -0.1").status == "ok"
    assert "is off by" in result_of("delta rule by chunk, gates down to -30").detail


@pytest.mark.simulated
def test_a_driver_that_runs_out_of_streams(monkeypatch):
    from vllm_ascend_mtp.simulator import runtime

    monkeypatch.setattr(capacity, "GRAPHS", runtime.settings().streams + 1)
    result = capacity.check_capacity()
    assert result.status == "failed"
    assert "stream" in result.detail
