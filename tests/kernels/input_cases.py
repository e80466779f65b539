"""Cases for the kernels that prepare a step and commit its result, called by vLLM's names."""

from types import SimpleNamespace

import numpy as np
import torch
from vllm.v1.worker.gpu import buffer_utils, cp_utils, input_batch
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator

from tests.kernels.bench import MAX_LEN, MAX_REQS, VOCAB

MAX_TOKENS = 40


def staged_writes(b):
    table = buffer_utils.StagedWriteTensor((4, 1100), torch.float32, b.device)
    column = buffer_utils.StagedWriteTensor(MAX_REQS, torch.int32, b.device)
    table.stage_write(3, 0, b.rng.random(1100).tolist())
    table.stage_write(0, 7, b.rng.random(5).astype(np.float32))
    table.stage_write(0, 12, [2.5])
    b.run(table.apply_write)
    table.stage_write(3, 1098, [-1.0, -2.0])
    b.run(table.apply_write)
    for slot in b.rng.permutation(MAX_REQS)[:4]:
        column.stage_write_elem(int(slot), int(slot) + 100)
    b.run(column.apply_write)
    return table.gpu, column.gpu


def prefill_inputs(b):
    # Mid-prompt, a last chunk that fills the table, decoding, and one token before the end.
    batch = b.batch([7, 5, 4, 1, 3])
    input_ids = b.ints(0, VOCAB, MAX_TOKENS)
    upcoming = b.ints(0, VOCAB, 1 + b.trial, MAX_REQS)
    b.run(
        input_batch.prepare_prefill_inputs,
        input_ids,
        upcoming,
        batch.idx_mapping,
        batch.padded_boundaries,
        b.ints(1, VOCAB, MAX_REQS, MAX_LEN),
        b.by_slot(batch, [20, MAX_LEN, 10, 9, 4]),
        b.by_slot(batch, [0, MAX_LEN - 5, 10, 8, 0]),
    )
    return input_ids, upcoming


def positions_and_lengths(b):
    batch = b.batch([[7, 0, 1, 4], [MAX_TOKENS], [1] * MAX_REQS][b.trial])
    positions, seq_lens = b.ints(0, 99, MAX_TOKENS, dtype=torch.int64), b.ints(1, 99, MAX_REQS)
    computed = b.ints(0, MAX_LEN, MAX_REQS)
    arguments = batch.idx_mapping, batch.padded_boundaries, computed, positions, seq_lens
    b.run(input_batch.prepare_pos_seq_lens, *arguments)
    return positions, seq_lens


def sampled_and_draft_inputs(b):
    # Decoding twice, mid-prompt, a prompt's end, and drafts straight after a prompt's last token.
    num_drafts, num_new = [(3, 1), (0, 1), (3, 0)][b.trial]
    drafts = np.minimum([3, 1, 0, 0, 3], num_drafts)
    batch = b.batch(drafts + np.array([1, 1, 6, 2, 1]))
    input_ids = b.ints(0, VOCAB, MAX_TOKENS)
    logits_indices = b.run(
        input_batch.combine_sampled_and_draft_tokens,
        input_ids,
        batch.idx_mapping,
        b.ints(100, 200, MAX_REQS, 1, dtype=torch.int64),
        batch.padded_boundaries,
        b.tensor([*(np.array([10, 25, 0, 8, 9]) + batch.lengths), 0, 0]),
        b.by_slot(batch, [10] * 5),
        b.ints(200, 300, MAX_REQS, num_drafts, dtype=torch.int64),
        b.tensor([0, *(drafts + num_new).cumsum()]),
        int((drafts + num_new).sum()),
        num_new,
    )
    return input_ids, logits_indices


def sampled_and_rejected_counts(b):
    batch = b.verify_batch()
    return b.run(
        input_batch.get_num_sampled_and_rejected,
        b.tensor(b.rng.integers(1, batch.lengths + 1)),
        b.tensor(np.resize([10, 9, 11], batch.size + 2)),
        batch.boundaries,
        batch.idx_mapping,
        b.by_slot(batch, 10),
    )


def post_update(b):
    batch = b.batch([4, 4, 9, 0, 2])
    counts = np.array([4, 2, 0, 0, 1])
    sampled = b.rng.integers(0, 3, (batch.size, 4))
    sampled[np.arange(4) >= counts[:, None]] = [-1, 2**40, VOCAB][b.trial]
    state = {
        "num_computed_tokens": b.ints(5, MAX_LEN, MAX_REQS),
        "last_sampled_tokens": b.ints(3, VOCAB, MAX_REQS, 1, dtype=torch.int64),
        "output_bin_counts": None if b.trial == 1 else b.ints(0, 3, MAX_REQS, VOCAB),
        "all_token_ids": b.ints(3, VOCAB, MAX_REQS, MAX_LEN),
        "total_len": b.by_slot(batch, [7, MAX_LEN - 2, MAX_LEN, 5, 1]),
        "draft_tokens_out": b.ints(0, VOCAB, MAX_REQS, 3, dtype=torch.int64),
    }
    b.run(
        input_batch.post_update,
        idx_mapping=batch.idx_mapping,
        sampled_tokens=b.tensor(sampled, torch.int64),
        num_sampled=b.tensor(counts),
        num_rejected=b.tensor([0, 2, 0, 0, 1]),
        query_start_loc=None if b.trial == 2 else batch.padded_boundaries,
        draft_tokens=b.ints(0, VOCAB, batch.size, 3, dtype=torch.int64) if b.trial else None,
        **state,
    )
    return state


def computed_token_counts(b):
    batch, computed = b.verify_batch(), b.ints(0, MAX_LEN, MAX_REQS)
    arguments = batch.idx_mapping, computed, batch.padded_boundaries
    b.run(input_batch.post_update_num_computed_tokens, *arguments)
    return computed


def expanded_mapping(b):
    batch = b.verify_batch()
    arguments = batch.idx_mapping, batch.rows, batch.boundaries, 16
    return b.run(input_batch.expand_idx_mapping, *arguments)


def local_lengths(b):
    size, rank, interleave = [(2, 1, 1), (4, 0, 4), (3, 2, 8)][b.trial]
    out, seq_lens = b.ints(1, 99, 70), b.tensor(np.arange(70))
    arguments = out, seq_lens, 64, size, rank, interleave
    return b.run(cp_utils.prepare_dcp_local_seq_lens, *arguments, num_reqs_padded=66), out


def block_tables(b):
    size, rank, interleave = [(1, 0, 1), (2, 1, 1), (3, 1, 2)][b.trial]
    groups = 3 if b.trial else 1
    widths = [12, 6, 12][:groups]
    tables = b.block_tables_cls(
        [4, 8, 4][:groups],
        MAX_REQS,
        MAX_TOKENS,
        widths,
        b.device,
        cp_size=size,
        cp_rank=rank,
        cp_interleave=interleave,
        slot_mapping_enabled=[True, True, False][:groups],
        dcp_sharded=[True, False, True][:groups],
    )
    batch = b.batch([9, 1, 4, 13])
    for overwrite in (True, False):
        for slot in batch.slots:
            ids = tuple(b.rng.integers(1, 999, width // 2).tolist() for width in widths)
            tables.append_block_ids(int(slot), ids, overwrite)
        b.run(tables.apply_staged_writes)

    results = []
    for count, padded in ((4, 6), (2, 3)):  # The second must clear rows that the first left.
        gathered = b.run(tables.gather_block_tables, batch.idx_mapping[:count], padded)
        results += [table.clone() for table in (*gathered, *tables.input_block_tables)]
    own = tuple(b.ints(1, 9, 5, width) for width in widths)
    pointers = torch.tensor([table.data_ptr() for table in own], dtype=torch.uint64)
    results += b.run(tables.gather_block_tables, batch.idx_mapping, 5, own, pointers)

    starts = np.repeat([0, MAX_LEN - 1, 5, 22], batch.lengths)
    positions = b.tensor([*(starts + batch.offsets_np), 9999, 9999], torch.int64)
    requests = b.tensor([*batch.slots[:2], -1, batch.slots[3]], torch.int64)
    for out in (None, b.ints(0, 9, groups, 32, dtype=torch.int64)):
        arguments = requests, batch.padded_boundaries, positions, 30, out
        results += [b.run(tables.compute_slot_mappings, *arguments), out]
    return results, tables.slot_mappings


def _draft_buffers(b):
    return SimpleNamespace(
        input_ids=b.ints(0, VOCAB, MAX_TOKENS),
        positions=b.tensor(np.resize([3, MAX_LEN - 1, MAX_LEN - 2], MAX_TOKENS), torch.int64),
        query_start_loc=b.ints(0, 99, MAX_REQS + 1),
        seq_lens=b.tensor(np.resize([4, MAX_LEN, MAX_LEN - 1], MAX_REQS)),
    )


def draft_prefill_inputs(b):
    batch, buffers = b.verify_batch(), _draft_buffers(b)
    rejected = b.rng.integers(0, batch.lengths)
    rejected[0] = 0
    last_indices, step = b.ints(1, 99, MAX_REQS, dtype=torch.int64), b.tensor(2, torch.int64)
    target = SimpleNamespace(
        num_reqs=batch.size,
        num_tokens=batch.rows,
        input_ids=b.ints(100, 200, batch.rows + 3),
        positions=b.ints(100, 200, batch.rows + 3, dtype=torch.int64),
        idx_mapping=batch.idx_mapping,
        query_start_loc=batch.padded_boundaries,
        seq_lens=b.ints(1, MAX_LEN, batch.size + 2),
    )
    returned = b.run(
        speculator.prepare_prefill_inputs,
        last_indices,
        step,
        buffers,
        target,
        b.tensor([0, *(batch.lengths - rejected)[1:]]),
        b.tensor(rejected),
        b.ints(200, 300, MAX_REQS, 1, dtype=torch.int64),
        b.ints(300, 400, 1, MAX_REQS),
        MAX_REQS,
    )
    return returned, last_indices, step, vars(buffers)


def draft_decode_inputs(b):
    num_reqs = [4, MAX_REQS, 1][b.trial]
    drafter = SimpleNamespace(
        draft_tokens=b.ints(100, 200, MAX_REQS, 3, dtype=torch.int64),
        input_buffers=_draft_buffers(b),
        sample_src_positions=b.ints(0, 99, MAX_REQS, dtype=torch.int64),
        max_model_len=MAX_LEN,
        max_num_reqs=MAX_REQS,
        advance_draft_positions=b.trial != 2,
    )
    target = SimpleNamespace(seq_lens=b.tensor(np.resize([9, MAX_LEN], MAX_REQS)))
    rejected = b.tensor(np.resize([2, 0, 1], num_reqs))
    method = speculator.TargetDependentARSpeculator._prepare_decode_inputs
    b.run(method, drafter, target, rejected, num_reqs, False, None)
    return vars(drafter.input_buffers), drafter.sample_src_positions


def draft_step_update(b):
    buffers, drafts = _draft_buffers(b), b.ints(0, VOCAB, MAX_REQS, 3, dtype=torch.int64)
    next_hidden, sources = b.logits(MAX_TOKENS), b.ints(0, 99, MAX_REQS, dtype=torch.int64)
    b.run(
        speculator.update_draft_inputs,
        b.ints(100, 200, 5, dtype=torch.int64),
        b.tensor([1, 2, 1][b.trial], torch.int64),
        b.logits(8),
        drafts,
        next_hidden,
        buffers,
        sources,
        5,
        b.tensor(MAX_LEN),
        3,
        advance_draft_positions=b.trial != 2,
    )
    return vars(buffers), drafts, next_hidden, sources


CASES = [
    staged_writes,
    prefill_inputs,
    positions_and_lengths,
    sampled_and_draft_inputs,
    sampled_and_rejected_counts,
    post_update,
    computed_token_counts,
    expanded_mapping,
    local_lengths,
    block_tables,
    draft_prefill_inputs,
    draft_decode_inputs,
    draft_step_update,
]
