import pytest
import torch
import torch.nn.functional as F

from vllm_ascend_mtp.vision.attention import attend_within_tiles


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_size", [8, 64, 72, 128])
def test_attention_stays_within_each_tile(head_size, dtype):
    torch.manual_seed(0)
    fused = torch.randn(3, 65, 3 * 2, head_size).to(dtype)
    out = attend_within_tiles(*fused.to("npu").chunk(3, dim=2), scale=0.3)
    expected = F.scaled_dot_product_attention(*fused.float().transpose(1, 2).chunk(3, 1), scale=0.3)
    torch.testing.assert_close(out.cpu().float(), expected.transpose(1, 2), atol=0.02, rtol=0.02)
