"""The attention layers' calls, at the edges of what the operators take."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

from vllm_ascend_mtp.attention import gqa
from vllm_ascend_mtp.attention.backend import most_blocks
from vllm_ascend_mtp.attention.fused import Keys, Queries
from vllm_ascend_mtp.attention.indexer import Rows
from vllm_ascend_mtp.attention.latents import Latents
from vllm_ascend_mtp.attention.plan import AttentionPlan, PrefillMetadata
from vllm_ascend_mtp.attention.prefill import attend_prefill
from vllm_ascend_mtp.attention.prolog import Prolog

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _configured():
    torch.default_generator.manual_seed(0)
    with set_current_vllm_config(VllmConfig()):
        yield


def rand(*shape):
    return torch.randn(shape).to(BF16).to("npu")


def check_causal(out, query, key, value, counts):
    requests = zip(*(part.cpu().float().split(counts) for part in (query, key, value)), strict=True)
    expected = [
        F.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in request), is_causal=True, scale=0.1
        ).transpose(0, 1)
        for request in requests
    ]
    torch.testing.assert_close(out.cpu().float(), torch.cat(expected), atol=0.02, rtol=0.02)


def test_the_prolog_takes_the_caches_as_bound_and_writes_no_padding(monkeypatch):
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", True, raising=False)
    cache = Latents("layer")
    layers = cache.latents, cache.ropes
    for layer in layers:
        layer.bind_kv_cache(torch.zeros(2, 1, 16, layer.width, dtype=BF16, device="npu"))
    parts = SimpleNamespace(
        fused_qkv_a_proj=SimpleNamespace(weight=rand(2112, 1024), output_sizes=[1536, 576]),
        q_b_proj=SimpleNamespace(weight=rand(192, 1536), output_size_per_partition=192),
        q_a_layernorm=SimpleNamespace(weight=rand(1536), variance_epsilon=1e-6),
        kv_a_layernorm=SimpleNamespace(weight=rand(512), variance_epsilon=1e-6),
    )
    slots = torch.tensor([-1, 21, -1]).to("npu")
    Prolog(parts)(Rows(rand(3, 1024)), rand(1, 128, 512), [rand(3, 64)] * 2, slots, cache, False)
    for layer in layers:
        assert layer.kv_cache.cpu().ne(0).any(-1).nonzero().tolist() == [[1, 0, 5]]


def test_heads_of_256_go_in_one_call_for_all_requests(monkeypatch):
    import torch_npu

    name, layouts = "npu_fused_infer_attention_score_v2", []
    operator = getattr(torch_npu, name)

    def counted(**arguments):
        layouts.append(arguments["input_layout"])
        return operator(**arguments)

    monkeypatch.setattr(torch_npu, name, counted)
    query, key, value = (rand(12, 2, 256) for _ in range(3))
    out = attend_prefill(
        Queries(query[..., :192], query[..., 192:]),
        (key, value),
        None,
        lambda key, value: Keys(key[..., :192], value, key[..., 192:]),
        PrefillMetadata([5, 6, 12], [5, 6, 12], []),
        0.1,
    )
    assert layouts == ["TND"]
    check_causal(out, query, key, value, [5, 1, 6])


def test_a_step_may_hold_more_tokens_than_a_gqa_cache_has_slots(monkeypatch):
    monkeypatch.setattr(gqa.Budget, "of", lambda config: None)
    layer = gqa.GqaAttention(2, 128, 0.1, 2, None, None, "auto", None, "decoder", None)
    query, key, value = (rand(40, 2, 128) for _ in range(3))
    cache = torch.zeros(2, 1, 16, 256, dtype=BF16, device="npu").transpose(0, 1)
    slots = torch.full((40,), -1)
    slots[2::3] = torch.arange(13)
    plan = AttentionPlan(slots.to("npu"), prefill=PrefillMetadata([40], [40], []))
    out = layer.forward(None, query, key, value, cache, plan, torch.empty_like(query))
    check_causal(out, query, key, value, [40])
    for part, rows in zip(cache.cpu()[0], (key, value), strict=True):
        assert torch.equal(part[:13], rows.cpu()[2::3].flatten(1))


def test_no_cache_tensor_outgrows_int32():
    sizes = {"block_size": 128, "dtype": BF16}
    latent, rope = (MLAAttentionSpec(num_kv_heads=1, head_size=n, **sizes) for n in (512, 64))
    assert most_blocks([latent, rope] * 3) == 32767
    grouped = AttentionSpec(num_kv_heads=4, head_size=64, **sizes)
    assert most_blocks([gqa.GqaBackend.customize_spec(grouped)]) == 32767
