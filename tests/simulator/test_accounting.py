"""The simulator's account of its own time, and of the cache that attention reads."""

import time

import torch
import torch_npu

from vllm_ascend_mtp.simulator import Probe


def spent(work):
    """The thread's CPU time, and the simulator's share of it."""
    before, started = Probe().counts()["simulator_ns"], time.thread_time_ns()
    work()
    return time.thread_time_ns() - started, Probe().counts()["simulator_ns"] - before


def test_arithmetic_is_the_simulators_time_eagerly_and_in_a_replay():
    x, graph = torch.ones(1024, 1024, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x @ x
    for work in (lambda: x @ x, graph.replay):
        total, own = spent(work)
        assert total / 2 < own <= total


def test_work_on_the_host_is_not_the_simulators_time():
    x = torch.ones(64, 64)
    assert spent(lambda: x @ x)[1] == 0


def test_attention_reads_a_shared_cache_once_up_to_its_lengths():
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, device="npu")

    latents, before = zeros(4, 128, 512), Probe().counts()["attention_cache_bytes"]
    torch_npu.npu_fused_infer_attention_score_v2(
        *(zeros(2, 1, 4, 512), latents, latents),
        query_rope=zeros(2, 1, 4, 64),
        key_rope=zeros(4, 128, 64),
        block_table=torch.arange(4, dtype=torch.int32, device="npu").view(2, 2),
        actual_seq_kvlen=[200, 7],
        block_size=128,
        num_query_heads=4,
        num_key_value_heads=1,
        input_layout="BSND",
    )
    assert Probe().counts()["attention_cache_bytes"] - before == 207 * (512 + 64) * 2
