"""MLA's up-projection as it is held after loading, and the joining of a pass's outputs."""

from types import SimpleNamespace

import pytest
import torch

from vllm_ascend_mtp.attention.fused import join
from vllm_ascend_mtp.attention.mla import AscendLatentAttention

TOKENS, HEADS, LATENT, ROPE = 5, 3, 512, 64


@pytest.mark.parametrize(("nope", "value"), [(128, 128), (192, 256)], ids=["DeepSeek", "GLM"])
def test_latents_expand_to_keys_and_values_that_need_no_copy(nope, value):
    torch.manual_seed(0)
    weight = (torch.randn(HEADS * (nope + value), LATENT) / LATENT**0.5).bfloat16()
    up = SimpleNamespace(weight=weight.to("npu"))
    layer = SimpleNamespace(
        parts=SimpleNamespace(kv_b_proj=up), num_heads=HEADS, nope_width=nope, _may_fuse=False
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


@pytest.mark.parametrize(("padding", "value"), [(0, 7), (2, 7), (3, 0)])
def test_padding_is_the_filler_where_that_is_long_enough(padding, value):
    outputs = [torch.full((1, 4), 1.0), torch.full((2, 4), 2.0)]
    joined = join(outputs, 3 + padding, filler=torch.full((2, 4), 7.0))
    assert joined[:, 0].tolist() == [1, 2, 2] + [value] * padding
