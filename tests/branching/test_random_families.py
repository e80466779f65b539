"""Random families in a small cache: all end, all are right, and nothing leaks."""

import random

import pytest

from tests.branching.bench import Bench

MAX_LENGTH = 72
SEEDS = 12


def random_bench(rng, **options):
    whole_sequence = MAX_LENGTH // 4 + 1 + (3 + options["drafts"]) * options["recurrent"]
    return Bench(
        max_length=MAX_LENGTH,
        blocks=whole_sequence + rng.choice([0, 0, 6, 30]),
        slots=rng.choice([1, 3, 12]),
        budget=rng.choice([18, 200]),
        image_room=rng.choice([8, 20]),
        scheduler_reserve_full_isl=rng.random() < 0.5,
        policy=rng.choice(["fcfs", "fcfs", "priority"]),
        forking={
            "root_cache_threshold": rng.choice([0, 0.2, 1, 1]),
            "child_overflow": rng.choice([0, 4]),
            "max_children": rng.choice([3, 100]),
        },
        **options,
    )


def random_job(rng):
    picture = rng.randrange(4)
    prompt = [picture] * 20 + [rng.randrange(50) for _ in range(rng.randint(1, 30))]
    images = [(f"{picture}-{index}", 1 + 10 * index, 8) for index in range(picture % 3)]
    return (prompt if images else prompt[rng.randrange(20) :]), rng.randint(1, 45), images


def run_trial(seed, **options):
    rng = random.Random(seed)
    bench = random_bench(rng, graph_prefill_tokens=(256, 4, 0)[seed % 3], **options)
    jobs, aborted = {}, set()
    for number in range(8):
        name = "page" + "_fork_1" * number
        jobs[name] = random_job(rng)
        bench.add(name, *jobs[name], priority=rng.randrange(3), logprobs=1)
        for _ in range(rng.randrange(15)):
            bench.step()
        if rng.random() < 0.25:
            victim = rng.choice(list(jobs))
            alive = victim not in aborted and not bench.replies[victim].reason
            assert [root.request_id for root in bench.abort([victim])] == [victim] * alive
            aborted |= {victim} if alive else set()
        if rng.random() < 0.05:
            assert bench.scheduler.reset_prefix_cache(reset_running_requests=True)
    bench.finish()

    assert set(bench.replies) <= set(jobs)
    assert sorted(bench.reported_finished) == sorted(jobs)
    for name, (prompt, max_tokens, _) in jobs.items():
        reply, expected = bench.replies[name], bench.expected(prompt, max_tokens)
        if name in aborted:
            assert reply.tokens == expected.merged[: len(reply.tokens)]
        else:
            assert (reply.tokens, reply.reason) == (expected.merged, expected.reason)
        scored = [c.new_logprobs.logprob_token_ids for c in reply.chunks if c.new_token_ids]
        assert [row[0] for rows in scored for row in rows] == reply.tokens
    return bench


@pytest.mark.parametrize("overlapped", [True, False])
@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(("drafts", "recurrent"), [(0, False), (3, False), (0, True), (3, True)])
def test_random_families(overlapped, caching, drafts, recurrent):
    options = {"overlapped": overlapped, "caching": caching, "recurrent": recurrent}
    benches = [run_trial(seed, drafts=drafts, **options) for seed in range(SEEDS)]
    assert sum(bench.preemptions for bench in benches) >= SEEDS
    assert any(bench.worker.rejected_forks for bench in benches) == bool(drafts)
