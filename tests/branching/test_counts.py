"""What forking saves, and what it costs the scheduler. Counted, never timed."""

import sys

import pytest

from tests.branching.bench import CHILD, END, FORK, Bench, scripted

BLOCK_SIZE, PROMPT_LENGTH = 128, 1000
LAYOUT = [10, 11, 12, 13, 14]
CONTENTS = [[20] * (90 + block % 20) + [END] for block in range(32)]


def parse(model, **options):
    bench = Bench(model, block_size=BLOCK_SIZE, max_length=8192, checks=False, **options)
    bench.add("page", [1] * PROMPT_LENGTH, max_tokens=7000)
    return bench


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_page_of_32_blocks(drafts, caching):
    model = scripted(PROMPT_LENGTH, [*[*LAYOUT, FORK] * 32, END], CONTENTS)
    forked = parse(model, drafts=drafts, accuracy=1, caching=caching)
    copies = [set() for _ in range(PROMPT_LENGTH // BLOCK_SIZE)]
    while forked.scheduler.has_unfinished_requests():
        forked.step()
        for row in forked.worker.rows.values():
            for seen, block in zip(copies, row.tables[0], strict=False):
                seen.add(block)
        # Past the root's blocks, a child's own text and its drafts reach into two at most.
        assert forked.blocks_in_use <= 10 + 2 * len(forked.scheduler.running)
    forked.finish()
    assert [len(seen) for seen in copies] == [1] * 7

    text = forked.replies["page"].tokens
    assert text == [*(t for content in CONTENTS for t in (*LAYOUT, CHILD, *content)), END]
    recomputed = [len(start) - 1 - shared for start, shared in forked.worker.starts[1:]]
    assert len(recomputed) == 32
    assert set(recomputed) == {1 if drafts else 0}

    stream = [*(token for token in text if token != END), END, *[0] * 20]
    sequential = parse(
        lambda tokens: stream[len(tokens) - PROMPT_LENGTH], drafts=drafts, accuracy=1
    )
    sequential.finish()
    print(f"{forked.steps} steps forked, {sequential.steps} in sequence")
    assert sequential.steps >= 8 * forked.steps


def lines_run(action):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    def outside_the_tests(frame, event, argument):
        return trace if "/tests/" not in frame.f_code.co_filename else None

    sys.settrace(outside_the_tests)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


def costs(children):
    """The lines that each kind of step runs, when one root has this many children."""
    ending = False

    def model(tokens):
        if tokens[-1] in (CHILD, 20):
            return END if ending else 20
        return FORK if len(tokens) < 2048 else 10

    bench = Bench(
        model,
        block_size=128,
        blocks=5000,
        slots=2048,
        budget=1 << 18,
        graph_prefill_tokens=1 << 18,
        checks=False,
        max_length=3000,
    )
    scheduler, lines = bench.scheduler, {}
    scheduler.max_num_active_reqs = 1
    bench.add("page", [1] * (2048 - children), max_tokens=2900)
    bench.run_until(lambda: scheduler.get_request_counts() == (1, children - 1))
    lines["waiting"] = lines_run(bench.step)
    scheduler.max_num_active_reqs = 2048
    lines["admitting"] = lines_run(bench.step)
    assert scheduler.get_request_counts() == (1 + children, 0)
    lines["decoding"] = lines_run(bench.step)
    taken = bench.pool.get_new_blocks(bench.pool.get_num_free_blocks())
    lines["preempting"] = lines_run(bench.step)
    assert bench.preemptions >= children // 200
    bench.pool.free_blocks(taken)
    ending = True
    lines["merging"] = lines_run(lambda: bench.run_until(lambda: len(scheduler.requests) == 1))
    bench.abort("page")
    bench.finish()
    return lines


def test_a_steps_work_grows_no_faster_than_the_live_branches():
    few, many = costs(250), costs(2000)
    print(few, many)
    for kind, lines in many.items():
        assert lines <= 1.1 * 8 * few[kind], kind
