"""Inputs on which vLLM's kernels would reach outside their buffers, and graph capture."""

import pytest
import torch
from vllm.triton_utils.dispatcher import KernelOverride
from vllm.v1.worker.gpu import buffer_utils
from vllm_ascend_mtp.compat.buffer_utils import apply_write
from vllm_ascend_mtp.compat.rejection_sampler import count_accepted

from tests.kernels.bench import keep_buffers_on
from vllm_ascend_mtp.compat import input_batch
from vllm_ascend_mtp.compat.block_table import TensorBlockTables
from vllm_ascend_mtp.sampling import draw, history, min_p, penalties, topk_topp
from vllm_ascend_mtp.sampling.indexing import mark_tokens


@pytest.fixture
def ints(npu):
    return lambda values, dtype=torch.int32: torch.tensor(values, dtype=dtype).to(npu)


def test_tokens_past_the_table_are_dropped(ints):
    table, total_len = ints([[1, 2, 3], [4, 5, 6], [0, 0, 0]]), ints([2, 3, 0])
    last = ints([[0]] * 3, torch.int64)
    input_batch.post_update(
        ints([0, 1], torch.int64),
        ints([0] * 3),
        last,
        None,
        ints([[7, 8, 9], [7, 8, 9]], torch.int64),
        ints([3, 2]),
        ints([0, 1]),
        ints([0, 3, 6]),
        table,
        total_len,
    )
    assert table.tolist() == [[1, 2, 7], [4, 5, 6], [0, 0, 0]]
    assert last.tolist() == [[9], [8], [0]]


def test_a_placeholder_draft_never_reaches_the_embedding(ints):
    input_ids = ints([9, 9, 9])
    input_batch.combine_sampled_and_draft_tokens(
        input_ids,
        ints([0], torch.int64),
        ints([[4]], torch.int64),
        ints([0, 3]),
        ints([8]),
        ints([2]),
        ints([[5, -1]], torch.int64),
        ints([0, 3]),
        3,
    )
    assert input_ids.tolist() == [4, 5, 0]


def test_ids_outside_the_vocabulary_mark_nothing(ints):
    marks = mark_tokens(ints([[-1, 1, 3, 99]]), ints([[1] * 4], torch.bool), 3)
    assert marks.tolist() == [[False, True, False]]


def test_a_prompt_counted_in_pieces(ints, monkeypatch):
    monkeypatch.setattr(history, "SCAN_TOKENS", 2)
    mask, counts = ints([[-1]]), ints([[9] * 4])
    tokens = ints([[0, 0, 3, 1, 2, 1, 1, 0]])
    penalties.bincount(ints([0], torch.int64), tokens, ints([3]), ints([7]), mask, counts, 7)
    assert (mask.tolist(), counts.tolist()) == ([[0b1001]], [[0, 3, 1, 0]])


@pytest.fixture
def make_tables(npu, monkeypatch):
    keep_buffers_on("npu", monkeypatch.setattr)
    kernel = KernelOverride(buffer_utils._apply_write_kernel, apply_write)
    monkeypatch.setattr(buffer_utils, "_apply_write_kernel", kernel)
    return lambda **options: TensorBlockTables([2], 2, 4, [3], npu, **options)


def test_a_new_request_sees_no_block_of_the_last(ints, make_tables):
    tables, request = make_tables(), ints([1], torch.int64)
    for blocks in ([5, 6, 7], [8]):
        tables.append_block_ids(1, (blocks,), overwrite=True)
        tables.apply_staged_writes()
    assert tables.gather_block_tables(request, 1)[0].tolist() == [[8, 0, 0]]
    slots = tables.compute_slot_mappings(request, ints([0, 3]), ints([1, 2, 6], torch.int64), 4)
    assert slots.tolist() == [[17, 0, -1, -1]]


def test_sliding_windows_are_refused(make_tables):
    with pytest.raises(ValueError, match="Sliding-window"):
        make_tables(sliding_window_reach=[4])


def decode_inputs(seed, device):
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape, generator=generator, dtype=dtype)

    inputs = {
        "logits": torch.randn(6, 4, generator=generator),
        "temperature": integers(0, 3, 6) / 2,
        "min_p": integers(0, 3, 6) / 10,
        "top_k": integers(1, 5, 6),
        "top_p": integers(7, 11, 6) / 10,
        "seeds": integers(0, 99, 6),
        "positions": integers(0, 99, 6),
        "drafts": integers(-1, 4, 2, 2),
        "requests": torch.randperm(3, generator=generator)[:2],
        "boundaries": torch.tensor([0, 3, 6], dtype=torch.int32),
        "computed": integers(0, 9, 3, dtype=torch.int32),
        "last": integers(0, 4, 3, 1),
        "counts": integers(0, 9, 3, 4, dtype=torch.int32),
        "table": integers(0, 4, 3, 8, dtype=torch.int32),
        "total_len": integers(1, 9, 3, dtype=torch.int32),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def decode_step(x):
    logits = x["logits"]
    draw.scale_rows_(logits, x["temperature"])
    min_p.mask_rows_(logits, x["min_p"])
    topk_topp.mask_rows_(logits, x["top_k"], x["top_p"])
    greedy = x["temperature"] == 0
    sampled = draw.sample_rows(logits, greedy, x["seeds"], x["positions"]).view(2, 3)
    accepted = count_accepted(sampled, x["drafts"])
    input_batch.post_update(
        x["requests"],
        x["computed"],
        x["last"],
        x["counts"],
        sampled,
        accepted + 1,
        2 - accepted,
        x["boundaries"],
        x["table"],
        x["total_len"],
    )


def test_a_replayed_graph_matches_eager_execution(npu):
    static, graph = decode_inputs(0, npu), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        decode_step(static)
    for seed in range(1, 6):
        eager = decode_inputs(seed, npu)
        for name, tensor in eager.items():
            static[name].copy_(tensor)
        graph.replay()
        decode_step(eager)
        for name, tensor in eager.items():
            assert torch.equal(static[name].cpu(), tensor.cpu()), name
