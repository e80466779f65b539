"""Applies the staged writes of a `StagedWriteTensor` in at most three launches, without Triton."""

import numpy as np
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from vllm_ascend_mtp.attention.context import ranges


def apply_write(self: StagedWriteTensor) -> None:
    if not self._staged_write_indices:
        return
    flat, contents = self.gpu.view(-1), np.concatenate(self._staged_chunks())
    starts = np.array(self._staged_write_indices) * self.gpu.stride(0) + self._staged_write_starts
    if len(starts) == 1:
        async_tensor_h2d(contents, out=flat[starts[0] : starts[0] + len(contents)])
    else:
        places = ranges(starts, np.diff(self._staged_write_cu_lens, prepend=0))
        values = async_tensor_h2d(contents, device=self.device, dtype=self.dtype)
        flat.index_copy_(0, async_tensor_h2d(places, device=self.device), values)
    self.clear_staged_writes()
