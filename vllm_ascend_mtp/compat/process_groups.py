"""Sizes the HCCL buffers of vLLM's process groups, and builds layers for a group other than TP's.

Each communicator takes twice its buffer size in device memory. The dispatch operators read
HCCL_BUFFSIZE, so it is set to what they need unless the user has set it. vLLM's groups each get a
smaller size through their own options.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
import torch_npu
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.utils.math_utils import cdiv

from vllm_ascend_mtp.compat.patching import patch_once
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.moe.exchange import DEFAULT_BUFFER_MB, MEGABYTE, Dispatch

SMALLEST_BUFFER_MB = 50


def as_tp_group(group: GroupCoordinator | None) -> AbstractContextManager[Any]:
    """Within this context, new layers shard their weights over `group` instead of the TP group."""
    return patch.object(parallel_state, "_TP", group) if group else nullcontext()


def with_buffers(megabytes: int) -> AbstractContextManager[Any]:
    """Within this context, new HCCL groups get buffers of this size."""
    new_group = dist.new_group

    def with_options(ranks: list[int], *, backend: str, **more: Any) -> Any:
        if backend == "hccl":
            more["pg_options"] = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
            more["pg_options"].hccl_config = {"hccl_buffer_size": megabytes}
        return new_group(ranks, backend=backend, **more)

    return patch.object(dist, "new_group", with_options)


def size_hccl_buffers() -> None:
    stock, given = GroupCoordinator.__init__, os.environ.get("HCCL_BUFFSIZE")
    if given is not None and not (given.isdecimal() and int(given)):
        refuse(f"HCCL_BUFFSIZE is {given!r}", "Give it a whole number of MB, or unset it")
    largest = min(int(given or DEFAULT_BUFFER_MB), DEFAULT_BUFFER_MB)

    def create(group: GroupCoordinator, *args: Any, **kwargs: Any) -> None:
        config = get_current_vllm_config()
        _size_dispatch_buffer(config)
        with with_buffers(min(_group_buffer_mb(config, kwargs.get("group_name")), largest)):
            stock(group, *args, **kwargs)

    patch_once(GroupCoordinator, "__init__", create)


def _size_dispatch_buffer(config: VllmConfig) -> None:
    """Runs as the first group is created: after the device is set, and before any communicator."""
    dispatch = Dispatch.of(config, torch_npu.npu.get_device_name())
    if dispatch and (tokens := min(dispatch.graph_tokens, dispatch.operator_limit()[0])):
        os.environ.setdefault("HCCL_BUFFSIZE", str(dispatch.buffer_mb(tokens)))


def _group_buffer_mb(config: VllmConfig, name: str | None) -> int:
    """A buffer size that holds one step's hidden states. Larger messages work, but more slowly."""
    if name == "pp":  # torch_npu sends through a communicator of P2P_HCCL_BUFFSIZE for each pair.
        return SMALLEST_BUFFER_MB
    tokens = config.scheduler_config.max_num_batched_tokens
    if name in ("dp", "ep"):
        tokens *= config.parallel_config.data_parallel_size
    needed = cdiv(tokens * 2 * config.model_config.get_hidden_size(), MEGABYTE)
    return max(needed, SMALLEST_BUFFER_MB)
