"""Cases for the kernels that turn logits into tokens and scores, called by vLLM's names."""

import functools
from types import SimpleNamespace

import numpy as np
import torch
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.gpu import buffer_utils, structured_outputs
from vllm.v1.worker.gpu.sample import (
    bad_words,
    gumbel,
    logit_bias,
    logprob,
    min_p,
    penalties,
    prompt_logprob,
    thinking_budget,
)
from vllm.v1.worker.gpu.states import RequestState

from tests.kernels.bench import MAX_LEN, MAX_REQS, VOCAB

WORDS = -(-VOCAB // 32)
# Few tokens and uneven odds, so that the few draws that the interpreter has time for can tell.
ODDS = np.array([0.5, 0.0, 0.3, 0.15, 0.05])


def on_ai_cores(case):
    """Fails the case if the simulator would send any of its kernels to the AI CPU."""

    @functools.wraps(case)
    def checked(b):
        if b.probe is None:
            return case(b)
        before = b.probe.ai_cpu_kernels()
        outputs = case(b)
        slow = b.probe.ai_cpu_kernels() - before
        assert not slow, slow
        return outputs

    return checked


def temperature(b):
    batch = b.verify_batch()
    logits = b.logits(batch.rows)
    b.run(gumbel.apply_temperature, logits, batch.expanded, b.choices([0, 1, 0.3, 1.7]))
    return logits


def greedy_sample(b):
    batch = b.verify_batch()
    return b.run(
        gumbel.gumbel_sample,
        b.logits(batch.rows).round(),  # ties
        batch.expanded,
        b.choices([0]),
        b.ints(0, 99, MAX_REQS, dtype=torch.int64),
        b.ints(0, 99, batch.rows, dtype=torch.int64),
        apply_temperature=bool(b.trial),
        is_drafting=False,
    )


def min_p_mask(b):
    batch = b.verify_batch()
    logits = b.logits(batch.rows)
    b.run(min_p.apply_min_p, logits, batch.expanded, b.choices([0, 1, 0.05, 0.4]))
    return logits


def top_k_top_p(b):
    k = None if b.trial == 1 else b.choices([1, 2, 20, VOCAB - 1, VOCAB], torch.int32)
    p = None if b.trial == 2 else b.choices([1e-9, 0.31, 0.9, 1])
    distinct, tied = (
        b.run(topk_topp_sampler.apply_top_k_top_p, logits, k, p, has_topp_only_rows=True)
        for logits in (b.logits(MAX_REQS), b.logits(MAX_REQS).round())
    )
    # vLLM's sort is not stable, so which of several equal logits it keeps is arbitrary.
    return distinct, tied.cpu().sort().values


@on_ai_cores
def token_counts(b):
    batch = b.batch([1] * 4)
    masks, counts = b.ints(0, 99, MAX_REQS, WORDS), b.ints(0, 9, MAX_REQS, VOCAB)
    b.run(
        penalties.bincount,
        batch.idx_mapping,
        b.ints(0, VOCAB, MAX_REQS, MAX_LEN),
        b.by_slot(batch, [1, MAX_LEN, 20, 1]),
        b.by_slot(batch, [1, MAX_LEN, 33, MAX_LEN]),
        masks,
        counts,
        MAX_LEN,
    )
    return masks, counts


@on_ai_cores
def penalised_logits(b):
    batch = b.verify_batch()
    logits = b.logits(batch.rows)
    counts = b.tensor(b.rng.poisson(0.4, (MAX_REQS, VOCAB)))
    b.run(
        penalties.apply_penalties,
        logits,
        batch.expanded,
        b.ints(-1, 4, batch.rows),
        batch.offsets,
        b.choices([1, 1.4, 0.6]),
        b.choices([0, 0.5, -1]),
        b.choices([0, 2, -0.3]),
        b.ints(-(2**31), 2**31, MAX_REQS, WORDS),
        counts,
    )
    return logits, counts


@on_ai_cores
def biased_logits(b):
    batch = b.batch([2] * MAX_REQS)
    logits = b.logits(batch.rows)

    def id_lists(width):
        return np.array([b.rng.permutation(VOCAB)[:width] for _ in range(MAX_REQS)])

    allowed = id_lists(8)
    allowed[:, 7] = allowed[:, 0]
    b.run(
        logit_bias.apply_logit_bias,
        logits,
        batch.expanded,
        b.tensor(8 + batch.offsets_np, torch.int64),
        b.tensor([0, 0, 0, 2, 2, 2, 8, 8, 1]),
        b.tensor(allowed),
        b.choices([0, 3, 16], torch.int32),
        b.tensor(id_lists(16)),
        b.tensor(b.rng.normal(0, 9, (MAX_REQS, 16)), torch.float32),
        b.tensor([10, 99, 0, 10, 99, 99, 99, 10, 99]),
        b.tensor([1, 4, 4, 2, 4, 4, 4, 0, 1]),
        b.tensor([0, 1, 0, 1, 1, 0, 1, 0, 1]),
        b.tensor(allowed[:, :4]),  # Some requests may say nothing but a stop token.
        bool(b.trial),
    )
    return logits


@on_ai_cores
def banned_words(b):
    batch = b.verify_batch()
    logits = b.logits(batch.rows)
    spelling, offsets = b.rng.integers(0, 2, (MAX_REQS, 16)), np.zeros((MAX_REQS, 7), int)
    for slot in range(MAX_REQS):
        offsets[slot, 1:] = b.rng.permutation([1, 2, 2, 3, 3, 5]).cumsum()
        spelling[slot, offsets[slot, 1:] - 1] = b.rng.permutation(VOCAB)[:6]
    counts = np.resize([6, 3, 6, 0], batch.size)
    offsets[batch.slots[1], 4:] = 1  # What a slot's former owner left is not in order.
    b.run(
        bad_words.apply_bad_words,
        logits,
        batch.expanded,
        b.tensor(spelling),
        b.tensor(offsets),
        b.by_slot(batch, counts),
        b.ints(0, 2, MAX_REQS, MAX_LEN),
        b.by_slot(batch, 2),
        b.by_slot(batch, np.resize([2, 3, MAX_LEN, 9, 4], batch.size)),
        b.ints(0, 2, batch.rows),
        batch.offsets,
        6,
    )
    return logits


@on_ai_cores
def thinking_budgets(b):
    opening, closing, forced = [
        ([0], [1], [1]),
        ([0, 1], [2, 2], [3, 2, 2]),
        ([0], [1, 2, 0], [3, 3, 1, 2, 0]),
    ][b.trial]
    requests = RequestState(MAX_REQS, 2 * MAX_LEN, 64, 15, VOCAB, b.device)
    config = SimpleNamespace(
        reasoning_start_token_ids=opening,
        natural_reasoning_end_token_ids=closing,
        reasoning_end_token_ids=forced,
    )
    state = thinking_budget.ThinkingBudgetState(requests, config)
    batch = b.batch([1, 3, 2, 16, 3])
    text = b.rng.integers(0, 4, (MAX_REQS, 2 * MAX_LEN))
    # One section opened long before the window that a step looks at.
    text[batch.slots[1]] = [*opening, *[3] * (2 * MAX_LEN - len(opening))]
    lengths = b.rng.integers(1, MAX_LEN, MAX_REQS)
    lengths[batch.slots[:2]] = 1, MAX_LEN
    requests.all_token_ids.gpu.copy_(b.tensor(text))
    requests.prefill_len.np[:] = lengths
    requests.total_len.gpu.copy_(b.tensor(lengths))
    for slot, budget in zip(batch.slots, [0, MAX_LEN, None, 2, 1], strict=True):
        state.add_request(int(slot), SimpleNamespace(thinking_token_budget=budget))
    b.run(state.apply_staged_writes)

    results = []
    for _ in range(3):
        logits = b.logits(batch.rows)
        context = SimpleNamespace(
            idx_mapping=batch.idx_mapping,
            idx_mapping_np=batch.slots,
            expanded_idx_mapping=batch.expanded,
            expanded_local_pos=batch.offsets,
            input_ids=b.ints(0, 4, batch.rows),
        )
        b.run(state.apply, logits, context)
        results.append(logits)
        lengths[batch.slots] += batch.lengths
        requests.total_len.gpu.copy_(b.tensor(lengths))
    return results


@on_ai_cores
def token_logprobs(b):
    logits = b.logits(4, [torch.float32, torch.float16, torch.float32][b.trial])
    return b.run(logprob.compute_token_logprobs, logits, b.ints(0, VOCAB, 4, 1 + 3 * b.trial))


@on_ai_cores
def top_scores(b):
    batch = b.batch([1, 2, 2])
    logits = b.tensor(b.rng.normal(0, 2, (batch.rows, VOCAB)), torch.float32)
    sampled = b.ints(0, VOCAB, batch.rows, dtype=torch.int64)
    state = logprob.LogprobTokenIdsState(MAX_REQS, b.device)
    for slot, ids in zip(batch.slots, ([5, 0, VOCAB - 1], None, [9]), strict=True):
        state.add_request(int(slot), SimpleNamespace(logprob_token_ids=ids))
    state.apply_staged_writes()
    boundaries = [None, batch.boundaries_np.tolist(), batch.boundaries][b.trial]
    return [
        b.run(
            logprob.compute_topk_scores,
            logits,
            [0, 2, VOCAB][b.trial],
            sampled,
            boundaries,
            logprob_token_ids_state=state,
            expanded_idx_mapping=batch.expanded,
            max_per_req_token_ids=requested,
            logits_mode=raw,
        )._asdict()
        for requested, raw in ((0, False), (3, False), (3, True))
    ]


@on_ai_cores
def prompt_targets(b):
    batch = b.batch([7, 1, 12])
    return b.run(
        prompt_logprob.get_prompt_logprobs_token_ids,
        batch.rows,
        batch.padded_boundaries,
        batch.idx_mapping,
        b.by_slot(batch, [0, 9, MAX_LEN - 13]),
        b.ints(0, VOCAB, MAX_REQS, MAX_LEN),
    )


@on_ai_cores
def grammar_mask(b):
    batch = b.batch([4, 1, 2, 4, 2])
    logits = b.logits(batch.rows)
    mapping = [request * 4 + row for request in (4, 0, 1) for row in range(4)]
    bitmask = b.ints(-(2**31), 2**31, len(mapping), WORDS)
    b.run(
        structured_outputs._apply_grammar_bitmask_kernel[len(mapping), 1],
        logits,
        logits.stride(0),
        b.tensor(mapping),
        batch.boundaries,
        bitmask,
        bitmask.stride(0),
        VOCAB,
        MASK_STRIDE=4,
    )
    return logits


@on_ai_cores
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


def _logits_of_odds(b, rows):
    return b.tensor(np.tile(ODDS, (rows, 1)), torch.float32).log()


def random_sample(b, count=80):
    return b.run(
        gumbel.gumbel_sample,
        _logits_of_odds(b, count) * 0.5,
        b.ints(0, MAX_REQS, count, dtype=torch.int64),
        b.choices([0.5]),
        b.ints(-(2**63), 2**63 - 1, MAX_REQS, dtype=torch.int64),
        b.tensor(np.arange(count), torch.int64),
        apply_temperature=True,
        is_drafting=False,
    )


def block_copies(b):
    """Two bf16 layers and an int8 one in one allocation, and more copies than one launch takes."""
    blocks, copies = 24, [1, 8, 11][b.trial]
    memory = b.ints(-128, 128, 3, blocks, 2, 16, 32, dtype=torch.int8)
    caches = memory[0].view(torch.bfloat16), memory[1].view(torch.bfloat16), memory[2]
    pairs = b.rng.permutation(blocks)[: 2 * copies].reshape(-1, 2).tolist()
    b.run(worker_utils.copy_kv_cache_blocks_inplace, caches, blocks, pairs)
    return memory


CASES = [
    temperature,
    greedy_sample,
    min_p_mask,
    top_k_top_p,
    token_counts,
    penalised_logits,
    biased_logits,
    banned_words,
    thinking_budgets,
    token_logprobs,
    top_scores,
    prompt_targets,
    grammar_mask,
    staged_writes,
    block_copies,
]
RANDOM_CASES = [random_sample]
