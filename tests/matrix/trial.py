"""One cell, through real engines, the judge and the ledger."""

import json
import math
import tempfile
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path

from tests.demo_checkpoint import derived
from tests.harness.judge import RememberingJudge
from tests.harness.server import LATE, Server, mtp
from tests.harness.trial import (
    Trial,
    check_decoding_stays_in_graphs,
    draft_counters,
    mixed_jobs,
)
from tests.matrix.cells import SPARSE
from tests.matrix.forks import branches
from tests.pool.master import Master, beside, pool_entry
from tests.transfer.pair import BLOCK, RECOMPUTE, Routed, Side, check_no_block_is_held, together
from vllm_ascend_mtp.reference.judge import MARGIN
from vllm_ascend_mtp.reference.language import LINE_LENGTH
from vllm_ascend_mtp.reference.quantize import dequantize

MIN_P = 0.1
SAMPLING = {
    "random": {"temperature": 1, "min_p": MIN_P, "top_k": 20, "top_p": 0.9999, "seed": 1},
    # Too light to change a token, so that the judge still knows what is right.
    "penalties": {"frequency_penalty": 1e-3, "repetition_penalty": 1.0001, "logprobs": 1},
}


@cache
def judge_of(family, quantized=None, margin=MARGIN):
    model = derived(family, quantized)
    if quantized:
        dequantize(model, model := model.with_name(f"{model.name}-dequantized"))
    return RememberingJudge(model, margin)


@contextmanager
def environment_of(cell):
    """A simulated device runs late, and a pool's master runs for as long as the servers do."""
    late = {LATE: "1"} | cell.environment
    if "pool" not in cell:
        yield late
        return
    with tempfile.TemporaryDirectory() as folder, Master(Path(folder)) as master:
        yield late | master.environment


@contextmanager
def serving(cell, environment):
    """Where requests go, and the server that decodes them."""
    model = cell.checkpoint
    if "one-server" in cell:
        pool = ("--kv-transfer-config", json.dumps(pool_entry())) * ("pool" in cell)
        with Server(model, *cell.flags, *pool, env=environment) as server:
            yield server, server
        return
    before, after = (*(mtp(1) if cell.drafts else ()), *cell.cache_flags), cell.flags
    if "pipelined" in cell:
        before, after = cell.flags, cell.on_one_rank.flags
    wrap = partial(beside, consumer_is_to_put=True) if "pool" in cell else dict
    prefill = Side(model, "producer", *before, env=environment, wrap=wrap)
    decode = Side(model, "consumer", *after, env=environment, wrap=wrap)
    sides = prefill, decode, 1 + ("pipelined" in cell and "DP2" in cell)
    with together(prefill, decode), Routed(*sides) as front:
        yield front, decode
        check_no_block_is_held(prefill)
        assert RECOMPUTE not in decode.log


def check_cell(cell):
    with environment_of(cell) as environment, serving(cell, environment) as (front, decoder):
        check_output(cell, front)
        check_ledger(cell.on_one_rank if "pipelined" in cell else cell, decoder)
        check_no_block_is_held(decoder)
        assert "EPLB" not in cell or decoder.metric("ascend_experts_moved") > 0


def jobs_of(cell):
    jobs = mixed_jobs(cell.drafts, ordinary=3)
    if "forks" in cell and cell.family in SPARSE:
        # After less than a line the demo is unsure, and rounding can change what its indexer
        # selects. Each child would repeat such a token, which a fresh request gives too.
        jobs = [job for job in jobs if len(job[0]) >= LINE_LENGTH]
    return jobs[:8] if "forks" in cell else jobs  # The children double the work.


@contextmanager
def prompts_from_the_pool(front, jobs):
    """Within this context only the pool has the prompts' full blocks, and all must be loaded."""
    server = getattr(front, "prefill", front)
    long_prompts = [prompt for prompt, _ in jobs if len(prompt) > BLOCK]
    front.generate_all([(prompt, 1) for prompt in long_prompts])
    check_no_block_is_held(server)
    assert server.post("/reset_prefix_cache").json() == {"success": True}
    yield
    in_full_blocks = sum((len(prompt) - 1) // BLOCK * BLOCK for prompt in long_prompts)
    assert server.metric("external_prefix_cache_hits_total") == in_full_blocks > 0


def check_output(cell, front):
    margin = MARGIN - math.log(MIN_P) * ("random" in cell)
    judge, jobs = judge_of(cell.family, cell.quantized, margin), jobs_of(cell)
    options = next((SAMPLING[value] for value in cell if value in SAMPLING), {})
    with prompts_from_the_pool(front, jobs) if "pool" in cell else nullcontext():
        samples = front.generate_all(jobs, clients=3 if "forks" in cell else 8, **options)
    if "forks" in cell:
        families = zip(samples, jobs, strict=True)
        samples = [one for sample, job in families for one in branches(judge, *sample, job[1])]
        assert len(samples) > 2 * len(jobs)
    else:
        assert [len(output) for _, output in samples] == [max_tokens for _, max_tokens in jobs]

    verdict = judge.verdict(samples, cell.drafts)
    rounds, accepted = draft_counters(front) if cell.drafts else (1, 0)
    trial = Trial(verdict.within_margin, accepted / rounds, verdict.accepted_per_round)
    print(trial, verdict)
    trial.check_tokens()
    # The judge cannot know what was drawn in a last round, past the end of the output.
    trial.check_acceptance(0.05 if "random" in cell else 0.02)
    if "random" in cell:
        assert verdict.worst_shortfall > MARGIN, "nothing was drawn at random"


def check_ledger(cell, server):
    reads_lengths = "exact" in cell and cell.family not in SPARSE and cell.drafts > 0
    if "eager" not in cell and not reads_lengths:
        check_decoding_stays_in_graphs(server, cell.ranks, counts_rows="all-to-all" in cell)
        return
    for ledger in server.ask_every_rank("step_ledger"):
        assert ledger["decode_steps"] > 0
        assert ledger["eager_decode_steps"] == ledger["decode_steps"] * ("eager" in cell)
        assert reads_lengths or not ledger["host_waits"]
