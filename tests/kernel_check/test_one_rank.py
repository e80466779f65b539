"""A fault in any fused operator costs its form or stops the server, and a sound device passes."""

import functools
import gc
import json

import pytest
import torch
import torch_npu
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import MultiModalConfig, set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from tests.harness.preloaded import inspect_models_in_process
from tests.kernel_check import faults
from tests.kernel_check.faults import ATTENTION, refusal, with_full_mask, wrong_answer
from tests.kernel_check.models import GQA, MODELS, TOWER, write_model
from vllm_ascend_mtp.attention.fused import causal_mask
from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.graphs.cache import fingerprint
from vllm_ascend_mtp.kernel_check import attention, recurrent, verdict
from vllm_ascend_mtp.kernel_check.bench import Bench

DEVICE = torch.device("npu", 0)
# Operator, model, and the forms that are withdrawn or else what the stop names.
OUTCOMES = [
    ("npu_rms_norm", "mla", {Form.NORM}),
    ("npu_add_rms_norm", "mla", {Form.NORM}),
    ("npu_add_rms_norm_dynamic_quant", "wide W8A8", {Form.NORM_TO_INT8}),
    ("npu_swiglu", "gqa", {Form.SWIGLU}),
    ("npu_swiglu", "mla", {Form.SWIGLU}),
    ("npu_rotary_mul", "gqa", {Form.ROPE}),
    ("npu_mla_prolog_v3", "wide", {Form.PROLOG}),
    ("npu_mla_prolog_v3", "wide W8A8", {Form.PROLOG}),
    ("npu_format_cast", "wide", {Form.PROLOG}),
    ("npu_format_cast", "wide W8A8", {Form.NZ_WEIGHTS, Form.PROLOG}),
    ("npu_dequant_swiglu_quant", "wide W8A8", {Form.SWIGLU_TO_INT8}),
    ("npu_dequant_swiglu_quant", "mla W4A8_DYNAMIC", {Form.SWIGLU_TO_INT8}),
    ("npu_dynamic_quant", "wide W8A8", "The int8 product of mlp.gate_up_proj"),
    ("npu_quant_matmul", "wide W8A8", "The int8 product of mlp.gate_up_proj"),
    ("npu_quantize", "wide W8A8", "The int8 product of self_attn.fused_qkv_a_proj"),
    ("npu_scatter_pa_kv_cache", "gqa", "The cache write"),
    ("npu_kv_rmsnorm_rope_cache_v2", "mla", "The cache write"),
    ("npu_interleave_rope", "mla", "Interleaved rope"),
    ("npu_transpose_batchmatmul", "mla", "The batched matmul"),
    (ATTENTION, "mla", "Attention with exact lengths"),
    (ATTENTION, "gqa", "Attention with exact lengths"),
    (ATTENTION, "sparse DCP", "Masked attention"),
    ("npu_gather_pa_kv_cache", "mla", "Attention to gathered context"),
    ("npu_attention_update", "mla", "The merge of partial attention"),
    ("npu_scatter_nd_update_", "sparse", "The indexer's cache write"),
    ("npu_lightning_indexer", "sparse", "The indexer"),
    ("npu_sparse_flash_attention", "sparse", "Sparse attention"),
    ("npu_sparse_flash_attention", "sparse DCP", "Sparse attention"),
    ("npu_quant_lightning_indexer", "sparse int8 DCP", "The int8 indexer"),
    ("npu_kv_quant_sparse_flash_attention", "sparse int8 W8A8_DYNAMIC", "Sparse attention"),
    ("npu_dynamic_quant", "sparse int8 DCP", "The int8 cache write"),
    ("npu_mla_prolog_v3", "sparse int8 W8A8_DYNAMIC", {Form.PROLOG}),
    ("npu_mla_prolog_v3", "wide int8 W8A8_DYNAMIC", {Form.PROLOG}),
    ("npu_dynamic_quant", "mla int8", "Attention with exact lengths"),
    ("npu_rms_norm", "hybrid", "The norm of a recurrent layer"),
    ("npu_scatter_nd_update_", "hybrid", "The write of recurrent states"),
    ("npu_recurrent_gated_delta_rule", "hybrid", "The delta rule of a decode step"),
    ("npu_chunk_gated_delta_rule", "hybrid", "The delta rule of a prompt"),
    ("npu_moe_gating_top_k", "mla", "The choice of experts"),
    ("npu_grouped_matmul", "mla", "The grouped matmul"),
    ("npu_grouped_matmul", "mla W4A8_DYNAMIC", "The grouped matmul"),
    ("npu_moe_init_routing_v2", "mla", "The routing of tokens to experts"),
    ("npu_moe_finalize_routing", "mla", "The routing of tokens to experts"),
]


@pytest.fixture(scope="module")
def config_of(tmp_path_factory):
    @functools.cache
    def make(name, settings):
        options = {"skip_tokenizer_init": True, "load_format": "dummy"}
        if MODELS[name] is not GQA:
            options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 3}
        if "int8" in name:
            options["kv_cache_dtype"] = "int8"
        if "sparse int8" in name:
            options["attention_config"] = {"indexer_kv_dtype": "int8"}
        folder = write_model(tmp_path_factory.mktemp("model"), name)
        arguments = EngineArgs(folder, additional_config=json.loads(settings), **options)
        config = arguments.create_engine_config()
        if "DCP" in name:
            config.parallel_config.decode_context_parallel_size = 2
        if "finegrained_tp_config" in settings:  # On one DP rank it would have been dropped.
            config.additional_config = json.loads(settings)
        if "PCP" in name:
            config.parallel_config.prefill_context_parallel_size = 2
        if "TP" in name:
            config.parallel_config.tensor_parallel_size = 2
        if name == "vision":
            config.model_config.multimodal_config = MultiModalConfig()
            config.model_config.hf_config.vision_config = TOWER
        return config

    inspect_models_in_process()
    return make


@pytest.fixture(scope="module")
def one_rank(config_of, tmp_path_factory):
    config, store = config_of("mla", "{}"), tmp_path_factory.mktemp("rank") / "store"
    torch_npu.npu.set_device(DEVICE)
    with set_current_vllm_config(config), torch.compiler.set_stance("force_eager"):
        init_worker_distributed_environment(config, 0, f"file://{store}", 0, "hccl")
        yield
    destroy_model_parallel()
    destroy_distributed_environment()


@pytest.fixture
def check(one_rank, config_of, monkeypatch):
    """Runs the check, and gives what it logged."""

    def run(name, **settings):
        config, lines = config_of(name, json.dumps(settings)), []
        if "DCP" in name:  # No check of a shard involves the others.
            monkeypatch.setattr(attention, "cache_shard", lambda _: Shard(2, 1, 1))
        for level in ("info", "warning"):
            monkeypatch.setattr(
                verdict.logger, level, lambda text, *args: lines.append(text % args)
            )
        verdict.check_kernels(config, DEVICE)
        return "\n".join(lines)

    yield run
    withdrawn.clear()


@pytest.fixture
def plant(monkeypatch):
    return lambda name, *how: monkeypatch.setattr(torch_npu, name, faults.faulty(name, *how))


def stop_for(subject):
    return pytest.raises(
        ValueError, match=f"{subject} failed its start-up test, and has no fallback"
    )


@pytest.mark.parametrize("model", MODELS)
def test_a_sound_device_passes_and_is_left_as_it_was(check, config_of, model):
    def state():
        seeds = torch.get_rng_state().tolist(), torch_npu.npu.get_rng_state().tolist()
        return seeds, torch_npu.npu.memory_allocated()

    causal_mask(DEVICE)  # The server keeps this one.
    gc.collect()  # Only before the check, so that garbage which it leaves still counts.
    config, before = config_of(model, "{}"), state()
    check(model)
    assert (withdrawn, state()) == ({}, before)
    assert config.compilation_config.static_forward_context == {}


@pytest.mark.parametrize("model", ["mla", "mla DCP", "gqa", "gqa DCP"])
def test_exact_lengths_pass_without_trying_the_mask(check, plant, model):
    plant(ATTENTION, refusal, with_full_mask)
    assert "masked_attention (switched off)" in check(model, lengths="exact")


def test_one_line_says_which_forms_were_chosen_and_why_not(check, plant):
    plant("npu_dequant_swiglu_quant", refusal)
    warning, line = check("mla W4A8_DYNAMIC", weight_nz_mode=0).splitlines()
    assert warning.endswith("on rank 0, call aclnnSomething failed, error code is 561002")
    assert line.endswith(
        "Fused forms in use: norm, norm_to_int8, swiglu, masked_attention. Not in use: "
        "swiglu_to_int8 (withdrawn), nz_weights (switched off), prolog (the sizes do not fit)."
    )


@pytest.mark.parametrize(
    ("part", "inputs", "layer"), [("oproj", 64, "self_attn.o_proj"), ("mlp", 32, "mlp.down_proj")]
)
def test_a_sharded_weight_is_tried_at_the_width_of_its_shard(check, plant, part, inputs, layer):
    def refuse_that_width(arguments, options):
        if arguments[0].shape[-1] == inputs:
            refusal(arguments, options)

    plant("npu_quant_matmul", refuse_that_width)
    with stop_for(f"The int8 product of {layer}"):
        check("wide W8A8", finegrained_tp_config={f"{part}_tensor_parallel_size": 8})


def test_every_operator_that_serves_has_a_fault_planted():
    planted = {name for name, *_ in OUTCOMES} | {faults.DISPATCH, faults.COMBINE}
    assert planted == faults.operators_that_serve()


@pytest.mark.parametrize("fault", [wrong_answer, refusal])
@pytest.mark.parametrize(("operator", "model", "outcome"), OUTCOMES)
def test_a_faulty_operator(check, plant, operator, model, outcome, fault):
    plant(operator, fault)
    if isinstance(outcome, set):
        check(model)
        assert withdrawn.keys() == outcome
    else:
        with stop_for(outcome) as stop:
            check(model)
        stop.match(
            "error code is 561002" if fault is refusal else "the result has a relative error of"
        )


@pytest.mark.parametrize("fault", [wrong_answer, refusal])
@pytest.mark.parametrize(
    ("model", "when", "subject"),
    [
        ("mla", lambda call: call["input_layout"] == "TND", "Prefill attention"),
        ("gqa", lambda call: call["input_layout"] == "TND", "Prefill attention"),
        ("vision", lambda call: "return_softmax_lse" not in call, "The vision tower's attention"),
    ],
)
def test_attention_that_is_faulty_in_one_layout(check, plant, model, when, subject, fault):
    plant(ATTENTION, fault, when)
    with stop_for(subject):
        check(model)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ("mla", refusal),
        ("mla", faults.unmasked_from(0)),
        ("mla", faults.unmasked_from(512)),
        ("gqa", faults.unmasked_from(8192)),
        ("mla", faults.hidden_tile_counts(512)),
        ("mla DCP", faults.hidden_tile_counts(512)),
        ("gqa", faults.hidden_tile_counts(8192)),
        ("mla", faults.reading_mask_as(lambda mask: mask[:1].expand_as(mask))),
        ("mla", faults.reading_mask_as(lambda mask: mask[:, :, :1].expand_as(mask))),
        ("gqa", faults.reading_mask_as(lambda mask: mask & mask.roll(1, -1))),
    ],
    ids=[
        *("refused", "ignored", "ignored past MLA's tile", "ignored past GQA's tile"),
        *("hidden tile", "hidden tile of a shard", "hidden GQA tile"),
        *("the first request's for all", "the first query's for all", "one key too many"),
    ],
)
def test_a_mishandled_mask_brings_exact_lengths(check, config_of, plant, model, fault):
    plant(ATTENTION, fault, with_full_mask)
    line = 'Masked attention failed its start-up test, so all ranks switch to lengths: "exact"'
    assert line in check(model)
    assert withdrawn.keys() == {Form.MASKED_ATTENTION}
    assert Settings.of(config_of(model, "{}")).lengths == "exact"


def test_a_hidden_tile_stops_a_sparse_model_only_under_dcp(check, plant):
    plant(ATTENTION, faults.hidden_tile_counts(16), with_full_mask)
    check("sparse")
    with stop_for("Masked attention"):
        check("sparse DCP")


def test_sparse_attention_is_tried_with_all_heads_where_tp_splits_tokens(check, plant):
    plant("npu_sparse_flash_attention", wrong_answer, lambda call: call["query_rope"].shape[1] == 4)
    check("sparse TP", enable_dsa_cp=False)
    with stop_for("Sparse attention"):
        check("sparse TP")


def test_a_padding_token_that_is_written_stops_the_server(check, plant):
    def wrap_around(arguments, _):
        arguments[4] = arguments[4] % arguments[2][..., 0, 0].numel()

    plant("npu_scatter_pa_kv_cache", wrap_around)
    with stop_for("The cache write"):
        check("gqa")


def test_a_recurrent_step_that_ignores_the_accepted_count_stops_the_server(check, plant):
    plant("npu_recurrent_gated_delta_rule", lambda _, options: options.pop("num_accepted_tokens"))
    with stop_for("The delta rule of a decode step"):
        check("hybrid")


def test_a_sound_delta_rule_passes_whatever_inputs_are_drawn(one_rank, config_of):
    """A server's settings change the draws. With one key head a rank, errors average out least."""
    bench = Bench(config_of("hybrid TP", "{}"), DEVICE)
    for _ in range(60):
        recurrent.prompts(bench)


def test_chunks_that_divide_by_their_decay_stop_the_server(check, plant):
    def underflow(_, options):
        """As a kernel does that forms exp(a) / exp(b), which is 0 / 0 after steep gates."""
        options["g"] = options["g"].masked_fill(options["g"].cumsum(0).exp() == 0, torch.nan)

    plant("npu_chunk_gated_delta_rule", underflow)
    with stop_for("The delta rule of a prompt"):
        check("hybrid")


def test_a_draw_from_inexact_integer_products_stops_the_server(check):
    class InexactProducts(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            out = operator(*arguments, **options or {})
            if operator is not torch.ops.aten.mul.Tensor or out.is_cpu or out.is_floating_point():
                return out
            return out.bfloat16().to(out.dtype)

    with InexactProducts(), stop_for("The random draw"):
        check("gqa")


def test_a_withdrawn_form_changes_the_name_of_torchairs_cache(check, config_of, plant):
    config = config_of("mla", "{}")
    before = fingerprint(config)
    plant("npu_rms_norm", refusal)
    check("mla")
    assert fingerprint(config) != before


@pytest.mark.parametrize("model", ["mla", "mla DCP", "mla int8"])
def test_a_prompts_absorbed_rows_are_checked(check, plant, model):
    def in_causal_rows_of_16(options):
        return options["sparse_mode"] == 3 and options["query"].shape[1:3] == (16, 4)

    plant(ATTENTION, wrong_answer, in_causal_rows_of_16)
    check(model, absorbed_prefill_tokens=0)
    with stop_for("A prompt's absorbed attention"):
        check(model)


def test_pcp_checks_causal_attention_to_more_keys_than_queries(check, plant):
    def with_more_keys(options):
        is_causal = options["input_layout"] == "TND" and options["sparse_mode"] == 3
        return is_causal and len(options["key"]) > len(options["query"])

    plant(ATTENTION, wrong_answer, with_more_keys)
    check("gqa")
    with stop_for("Attention of a prompt's pieces"):
        check("gqa PCP")
