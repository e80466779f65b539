"""Run every case on one side, `triton` or `npu`, and save what came out.

Each side needs a process of its own: Triton's interpreter is chosen at import, and registering
our kernels rebinds vLLM's for good.
"""

import os
import sys
import traceback
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from tests.kernels.bench import TRIALS, Bench, keep_buffers_on


def set_up_triton(reached):
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", VLLM_PLUGINS="")
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.gpu.block_table import BlockTables
    from vllm.v1.worker.gpu.metrics import logits

    # The interpreter can run neither the top-k/top-p kernel nor libdevice.
    topk_topp_sampler.HAS_TRITON = False
    logits.libdevice = SimpleNamespace(isnan=lambda values: values != values)
    keep_buffers_on("cpu")
    return "cpu", BlockTables, None


def set_up_npu(reached):
    sys.modules["triton"] = None
    from vllm.triton_utils.dispatcher import register_kernels

    from vllm_ascend_mtp.compat.block_table import TensorBlockTables
    from vllm_ascend_mtp.compat.kernel_table import OVERRIDES
    from vllm_ascend_mtp.worker import probe

    def recorded(name, override):
        def call(*args, **kwargs):
            reached.add(name)
            return override(*args, **kwargs)

        return call

    register_kernels({name: recorded(name, override) for name, override in OVERRIDES.items()})
    keep_buffers_on("npu")
    return "npu", TensorBlockTables, probe.attached


def main(side, path):
    reached = set()
    machine = {"triton": set_up_triton, "npu": set_up_npu}[side](reached)
    from tests.kernels import input_cases, sampling_cases

    results = {}
    for case in input_cases.CASES + sampling_cases.CASES + sampling_cases.RANDOM_CASES:
        benches = [Bench(trial, *machine) for trial in range(TRIALS)]
        try:
            outputs = [tree_map_only(torch.Tensor, torch.Tensor.cpu, case(b)) for b in benches]
            waits = sum(bench.host_waits for bench in benches)
            results[case.__name__] = {"outputs": outputs, "host_waits": waits}
        except Exception:
            results[case.__name__] = {"error": traceback.format_exc()}
    torch.save({"results": results, "reached": sorted(reached)}, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
