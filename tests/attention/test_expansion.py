"""MLA's up-projection as it is held after loading."""

from types import SimpleNamespace

import pytest
import torch

from vllm_ascend_mtp.attention.mla import AscendLatentAttention

TOKENS, HEADS, LATENT, ROPE = 5, 3, 512, 64


@pytest.mark.parametrize(("nope", "value"), [(128, 128), (192, 256)], ids=["DeepSeek", "GLM"])
def test_latents_expand_to_keys_and_values_that_need_no_copy(nope, value):
    torch.manual_seed(0)
    weight = (torch.randn(HEADS * (nope + value), LATENT) / LATENT**0.5).bfloat16()
    up = SimpleNamespace(weight=weight.to("npu"))
    layer = SimpleNamespace(
        parts=SimpleNamespace(kv_b_proj=up),
        num_heads=HEADS,
        nope_width=nope,
        _may_fuse=False,
        _sparse=None,
    )
    AscendLatentAttention.process_weights_after_loading(layer)
    latent, rope = (torch.randn(TOKENS, 1, width).bfloat16() for width in (LATENT, ROPE))
    keys = AscendLatentAttention._expand(layer, latent.to("npu"), rope.to("npu"))

    exact = (latent[:, 0].double() @ weight.double().T).view(TOKENS, HEADS, -1)
    for got, expected in zip(keys[:2], exact.split([nope, value], -1), strict=True):
        assert got.is_contiguous()
        torch.testing.assert_close(got.cpu().double(), expected, rtol=2**-8, atol=1e-5)
    assert torch.equal(layer.key_up.cpu(), weight.view(HEADS, -1, LATENT)[:, :nope])
    assert up.weight.numel() == 0
