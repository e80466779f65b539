"""Calls an operator on the simulated device from host tensors, and builds legal arguments."""

import importlib

import pytest
import torch
from torch.utils._pytree import tree_map_only

from vllm_ascend_mtp import simulator
from vllm_ascend_mtp.simulator.rules import ContractError

BF16 = torch.bfloat16
FIA = "npu_fused_infer_attention_score_v2"


def operator(name):
    simulator.install()
    return getattr(importlib.import_module("torch_npu"), name)


def moved(tree, device):
    """Every tensor in `tree` on `device`, with its strides kept."""
    simulator.install()

    def move(tensor):
        if tensor.is_contiguous():
            return tensor.to(device)
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        storage = tensor.as_strided((count,), (1,), 0).to(device)
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(torch.Tensor, move, tree)


def run(name, **arguments):
    """The operator's results on the host."""
    return moved(operator(name)(**moved(arguments, "npu")), "cpu")


def run_in_place(name, **arguments):
    """The operator's arguments on the host, as it left them."""
    arguments = moved(arguments, "npu")
    operator(name)(**arguments)
    return moved(arguments, "cpu")


def assert_refused(name, arguments, message):
    with pytest.raises(ContractError) as refusal:
        run(name, **arguments)
    assert message in refusal.value.rule
    assert name in refusal.value.rule
    assert refusal.value.source


def assert_rounds_to(actual, exact):
    """`actual` is `exact` but for one rounding to its own dtype."""
    rtol = max(torch.finfo(actual.dtype).eps, 1e-4)
    torch.testing.assert_close(actual.double(), exact.double(), rtol=rtol, atol=1e-4)


def rand(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def strided(*shape, dtype=BF16):
    return zeros(*shape[:-1], 2 * shape[-1], dtype=dtype)[..., : shape[-1]]


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def causal_template():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1)
