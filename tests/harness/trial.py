"""A concurrent load on a server, judged by the fp32 reference."""

import operator
import random
from dataclasses import dataclass

from tests.harness.server import simulating
from vllm_ascend_mtp.reference.language import prompt_ids

CHUNK = 64
MAX_LENGTH = 768
# Prompts advance by one chunk a step, so that they share many steps with verify rows.
CHUNKED = (
    *("--max-model-len", MAX_LENGTH, "--max-num-seqs", 7, "--max-num-batched-tokens", 256),
    *("--long-prefill-token-threshold", CHUNK),
)


def mixed_jobs(drafts, seed=0, ordinary=14):
    """`(prompt, max_tokens)` pairs, with every length at which a prompt resembles a verify row."""
    rng = random.Random(seed)
    edges = range(1, drafts + 3)
    lengths = [*edges, *(CHUNK * rng.randint(1, 5) + edge for edge in edges), 127, 128, 129]
    lengths += [rng.randint(20, 600) for _ in range(ordinary)]
    rng.shuffle(lengths)
    return [(prompt_ids(length, rng.getrandbits(30)), rng.randint(50, 110)) for length in lengths]


@dataclass
class Trial:
    within_margin: float
    accepted_per_round: float
    reference_per_round: float

    def check_tokens(self):
        assert self.within_margin >= 0.995, f"tokens outside the margin: {self}"

    def check_acceptance(self, tolerance=0.02):
        error = abs(self.accepted_per_round - self.reference_per_round)
        assert error <= tolerance * self.reference_per_round, f"acceptance is off: {self}"

    def check(self):
        self.check_tokens()
        self.check_acceptance()


def draft_counters(server):
    names = "spec_decode_num_drafts_total", "spec_decode_num_accepted_tokens_total"
    return [server.metric(name) for name in names]


def run_trial(server, judge, drafts, jobs=None, **options):
    jobs = jobs or mixed_jobs(drafts)
    before = draft_counters(server)
    samples = server.generate_all(jobs, **options)
    rounds, accepted = map(operator.sub, draft_counters(server), before)
    assert [len(output) for _, output in samples] == [max_tokens for _, max_tokens in jobs]
    verdict = judge.verdict(samples, drafts)
    trial = Trial(verdict.within_margin, accepted / rounds, verdict.accepted_per_round)
    print(trial, f"over {verdict.tokens} tokens and {rounds:.0f} rounds")
    return trial


def check_decoding_stays_in_graphs(server, ranks=1, counts_rows=False):
    """With `counts_rows`, the experts' exchange makes the host wait in eager steps."""
    ledgers = server.rpc("every_step_ledger")
    print(ledgers)
    assert len(ledgers) == ranks
    for ledger in ledgers:
        assert ledger["decode_steps"] >= 20
        assert ledger["eager_decode_steps"] == 0
        assert ledger["host_waits"] == (0 if simulating() else None)
        # The host reads the drafts only for a grammar to see.
        if simulating():
            assert (ledger["all_host_waits"] > ledger["grammar_waits"]) == counts_rows
        assert ledger["graph_replays"] == 2 * ledger["decode_steps"]
        assert ledger["ai_cpu_kernels"] == (0 if simulating() else None)
        assert ledger["all_steps"] - ledger["decode_steps"] >= ledger["all_eager_steps"]
    assert server.metric("ascend_graph_replays_total") >= 40
    assert server.metric("ascend_eager_decode_steps_total") == 0
    assert server.metric("ascend_length_reads_total") == 0
