"""Names that vLLM offers no hook for. This is the only module that rebinds any."""

import pkgutil

import torch

from vllm_ascend_mtp.kernels.block_table import TensorBlockTables

REBINDINGS: dict[str, object] = {
    # The runner and its grammar worker reach for CUDA's streams by name.
    "torch.cuda.Stream": torch.npu.Stream,
    "torch.cuda.stream": torch.npu.stream,
    "torch.cuda.current_stream": torch.npu.current_stream,
    # vLLM takes pinned memory to mean that the device can address it. An NPU cannot.
    "vllm.v1.worker.gpu.buffer_utils.is_uva_available": lambda: False,
    # The stock tables are reached through raw pointers, which only Triton can follow.
    "vllm.v1.worker.gpu.model_runner.BlockTables": TensorBlockTables,
}


def apply() -> None:
    for name, replacement in REBINDINGS.items():
        owner_name, _, attribute = name.rpartition(".")
        owner = pkgutil.resolve_name(owner_name)
        if not hasattr(owner, attribute):
            raise AttributeError(f"{name} has moved, so the plugin cannot replace it.")
        setattr(owner, attribute, replacement)
