import gc

import psutil
import pytest
import torch
import torch_npu

MB = 1 << 20


@pytest.fixture(autouse=True)
def _no_garbage():
    gc.collect()


def buffer(megabytes):
    return torch.empty(megabytes * MB, dtype=torch.uint8, device="npu")


def test_statistics_follow_allocations():
    gc.collect()  # Earlier tests' garbage must not be freed between the readings.
    free, total = torch.accelerator.get_memory_info()
    before = torch.npu.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    x = buffer(4) + 1
    assert torch.npu.memory_allocated() == before + 4 * MB
    assert torch.accelerator.memory_stats()["allocated_bytes.all.peak"] == before + 8 * MB
    assert torch.npu.mem_get_info() == (free - 4 * MB, total)
    assert torch.npu.mem_get_info(5) == (total, total)
    del x
    torch.npu.empty_cache()
    torch.accelerator.empty_host_cache()
    assert torch.npu.mem_get_info() == (free, total)
    assert torch.npu.get_device_properties().total_memory == total


def test_memory_runs_out():
    free, _ = torch.npu.mem_get_info()
    with pytest.raises(torch.OutOfMemoryError, match="VLLM_ASCEND_MTP_SIM_MEMORY_MB"):
        torch.empty(free + 1, dtype=torch.uint8, device="npu")
    assert torch.npu.mem_get_info()[0] == free


def capture_chain(x, pool):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, pool=pool):
        for _ in range(10):
            x = x + 1
    return graph, torch_npu._C._weak_ref_tensor(x)


def test_a_shared_pool_is_reused_between_intermediates_and_graphs():
    x, pool = buffer(4).zero_(), torch.npu.graph_pool_handle()
    before = torch.npu.memory_reserved()
    graphs = [capture_chain(x[: size * MB], pool) for size in (4, 3, 1)]
    assert torch.npu.memory_reserved() == before + 8 * MB
    for graph, output in graphs:
        graph.replay()
        assert (output == 10).all()
    del graphs, graph, output
    assert torch.npu.memory_reserved() == before


def test_separate_pools_share_nothing():
    x = buffer(4)
    before = torch.npu.memory_reserved()
    graphs = [capture_chain(x, None) for _ in range(2)]
    assert torch.npu.memory_reserved() == before + len(graphs) * 8 * MB


def test_a_replay_overwrites_a_freed_output_of_the_same_pool():
    zeros, ones = (torch.full((4,), value, device="npu") for value in (0, 1))
    pool = torch.npu.graph_pool_handle()
    first, output = capture_chain(zeros, pool)
    second, _ = capture_chain(ones, pool)
    first.replay()
    second.replay()
    assert output.tolist() == [11] * 4


def test_a_large_buffer_is_poisoned_and_zeroed_without_being_resident():
    resident = psutil.Process().memory_info().rss
    buffer = torch.empty(512 << 20, dtype=torch.int8, device="npu")
    buffer[3:-5].zero_()
    assert psutil.Process().memory_info().rss - resident < 64 << 20
    assert buffer[:5].tolist() == [-1, -1, -1, 0, 0]
    assert buffer[-7:].tolist() == [0, 0, -1, -1, -1, -1, -1]
    assert buffer[:: 1 << 20].cpu().count_nonzero() == 1
