"""Run every case on one side, `triton` or `npu`, and save what came out.

Each side needs a process of its own: Triton's interpreter is chosen at import, and registering
our kernels rebinds vLLM's for good.
"""

import functools
import os
import sys
import traceback

import torch
from torch.utils._pytree import tree_map_only

from tests.kernels.bench import TRIALS, VOCAB, Bench, keep_buffers_on


def set_up_triton(reached):
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", VLLM_PLUGINS="")
    from vllm.v1.sample.ops import topk_topp_sampler

    # The interpreter cannot run the top-k/top-p kernel.
    topk_topp_sampler.HAS_TRITON = False
    keep_buffers_on("cpu")
    return "cpu", None


def under_vllms_names():
    """What the pipeline calls by itself, so that it too is compared with vLLM's kernels."""
    from vllm_ascend_mtp.sampling.draw import Draw
    from vllm_ascend_mtp.sampling.filters import Filters

    draw_for = functools.cache(lambda size: Draw(size, torch.device("npu"), in_place=True))
    for size in VOCAB, 5:  # Its tables are uploaded with a wait.
        draw_for(size)

    def sample(logits, requests, temperature, seeds, positions, apply_temperature, is_drafting):
        temperature = temperature[requests]
        temperature = temperature if apply_temperature else temperature.sign()
        return draw_for(logits.shape[1])(logits.clone(), temperature, seeds[requests], positions)

    def process(logits, temperature=None, min_p=None, k=None, p=None):
        ones, size = torch.ones_like(logits[:, 0]), logits.shape[1]
        limits = (min_p, 0 * ones), (k, (size * ones).int()), (p, ones)
        filters = Filters(*((off if given is None else given)[:, None] for given, off in limits))
        temperature = ones if temperature is None else temperature
        draw_for(size)(logits, temperature, ones.long(), ones.long(), filters)
        return logits

    def by_request(name):
        return lambda logits, requests, values: process(logits, **{name: values[requests]})

    def keep_the_best(logits, k, p, **_):
        return process(logits, k=k, p=p)

    sampling = "vllm.v1.worker.gpu.sample"
    return {
        f"{sampling}.gumbel.gumbel_sample": sample,
        f"{sampling}.gumbel.apply_temperature": by_request("temperature"),
        f"{sampling}.min_p.apply_min_p": by_request("min_p"),
        "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": keep_the_best,
    }


def set_up_npu(reached):
    sys.modules["triton"] = None
    from vllm.triton_utils.dispatcher import register_kernels
    from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

    from vllm_ascend_mtp.compat.kernel_table import OVERRIDES
    from vllm_ascend_mtp.compat.staged_writes import apply_write
    from vllm_ascend_mtp.worker import probe

    def recorded(name, override):
        def call(*args, **kwargs):
            reached.add(name)
            return override(*args, **kwargs)

        return call

    register_kernels({name: recorded(name, override) for name, override in OVERRIDES.items()})
    register_kernels(under_vllms_names())
    StagedWriteTensor.apply_write = apply_write
    keep_buffers_on("npu")
    return "npu", probe.attached


def main(side, path):
    reached = set()
    machine = {"triton": set_up_triton, "npu": set_up_npu}[side](reached)
    from tests.kernels import sampling_cases

    results = {}
    for case in sampling_cases.CASES + sampling_cases.RANDOM_CASES:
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
