import pytest

from vllm_ascend_mtp.moe.exchange import MoeShape, can_dispatch

A2, A3 = "Ascend910B3", "Ascend910_9392"


def deepseek(ranks, hidden=7168):
    return MoeShape(ranks=ranks, experts=256, top_k=8, hidden=hidden)


@pytest.mark.parametrize(
    ("chip", "shape", "tokens", "buffer_mb", "fused"),
    [
        (A2, deepseek(16), 32, 200, True),
        (A2, deepseek(16), 64, 200, False),  # 228 MB of buffer
        (A2, deepseek(16), 64, 228, True),
        (A2, deepseek(16), 256, 4096, True),
        (A2, deepseek(16), 257, 4096, False),
        (A2, deepseek(6), 1, 200, False),  # The experts do not divide.
        (A2, MoeShape(12, 24, 4, 256), 1, 200, False),
        (A2, deepseek(16, hidden=8192), 1, 200, False),
        (A3, MoeShape(12, 24, 4, 1024), 1, 200, True),
        (A3, deepseek(32), 512, 4096, True),
        (A3, deepseek(32), 513, 4096, False),
        (A3, deepseek(32), 512, 200, False),
        (A3, deepseek(32, hidden=256), 1, 200, False),
    ],
)
def test_tokens_are_dispatched_only_within_the_operators_limits(
    chip, shape, tokens, buffer_mb, fused, monkeypatch
):
    monkeypatch.setenv("HCCL_BUFFSIZE", str(buffer_mb))
    assert can_dispatch(chip, shape, tokens) is fused
