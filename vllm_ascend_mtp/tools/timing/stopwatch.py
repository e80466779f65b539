"""Times on the device by its events, and on the host by its own clock. All are in microseconds."""

import statistics
import time
from collections.abc import Callable

import torch
import torch_npu

from vllm_ascend_mtp.graphs.acl import AclGraphs, HostLengths
from vllm_ascend_mtp.tools.timing.samples import Sample, latent_attention

_CALLS, _REPEATS, _LAYERS = 16, 5, 64


@torch.inference_mode()
def time_kernel(sample: Sample, size: int) -> float:
    """Each call has inputs of its own, since a model finds no layer's weights in the L2 cache."""
    launches = [sample.make(size) for _ in range(_CALLS)]

    def chain() -> None:
        for launch in launches:
            launch()

    run = _captured(chain) if sample.in_graphs else chain
    start, end = (torch_npu.npu.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(_REPEATS):
        run()  # It keeps the device busy while the host queues the timed one.
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / _CALLS)
    return statistics.median(times)


@torch.inference_mode()
def time_launch() -> float:
    """Includes a final synchronization, because torch-npu launches from a background thread."""
    tiny = torch.zeros(8, device="npu")

    def chain() -> None:
        for _ in range(_LAYERS * _CALLS):
            tiny.neg_()
        torch_npu.npu.synchronize()

    return _on_host(chain) / _LAYERS / _CALLS


@torch.inference_mode()
def time_replay() -> float:
    tiny = torch.zeros(8, device="npu")
    return _on_host(_captured(lambda: [tiny.neg_() for _ in range(_LAYERS * _CALLS)]))


@torch.inference_mode()
def time_update() -> float:
    """The time of one task update, including its small share of the replay and of the events."""
    lengths = HostLengths([1024, 1024])
    attend = latent_attention(len(lengths.values), lengths)
    replay = _captured(lambda: [attend() for _ in range(_LAYERS)])

    def rebind() -> None:
        lengths.values = [length + 128 for length in lengths.values]
        replay()

    return _on_host(rebind) / _LAYERS


OVERHEADS = {"launch": time_launch, "replay": time_replay, "update": time_update}


def _captured(program: Callable[..., object]) -> Callable[[], None]:
    def without_results() -> None:
        program()

    program()  # A first call may load its kernel, which a capture cannot.
    graphs = AclGraphs()
    graphs.capture("chain", without_results)
    return lambda: graphs.replay("chain")


def _on_host(call: Callable[[], None]) -> float:
    times = []
    for _ in range(_REPEATS):
        torch_npu.npu.synchronize()
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    torch_npu.npu.synchronize()
    return statistics.median(times)
