"""The rules of forking, one by one, on the real scheduler."""

import pytest
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState

from tests.branching.bench import CHILD, END, FORK, Bench, scripted

PROMPT = [1, 2, 3, 4, 5]
EXAMPLE = scripted(5, [10, 11, FORK, 12, 13, 14, FORK, END], [[20, 21, END], [30, END]])
MERGED = [10, 11, CHILD, 20, 21, END, 12, 13, 14, CHILD, 30, END, END]


def page(children, length=20, prompt_length=5, layout=(10, FORK)):
    return scripted(prompt_length, [*layout * children, END], [[20] * length + [END]] * children)


def started(bench):
    """The first token of each sequence that was admitted, and for a child its number."""
    return [(s[0], s.count(FORK) + 1 if CHILD in s else 0) for s, _ in bench.worker.starts]


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("drafts", [0, 7])
def test_children_start_from_all_that_the_root_has_computed(drafts, caching):
    """With drafts, one accepted run holds both forks and the root's end."""
    bench = Bench(EXAMPLE, drafts=drafts, accuracy=1, caching=caching)
    bench.add("page", PROMPT)
    bench.finish()
    assert bench.worker.starts[1:] == [
        ([*PROMPT, 10, 11, CHILD], 7 - bool(drafts)),
        ([*PROMPT, 10, 11, FORK, 12, 13, 14, CHILD], 11 - bool(drafts)),
    ]
    assert (bench.replies["page"].tokens, bench.replies["page"].reason) == (MERGED, "stop")


@pytest.mark.parametrize(("drafts", "shared"), [(0, 8), (3, 7)])
def test_a_token_is_not_shared_if_its_mtp_entry_has_read_the_fork_token(drafts, shared):
    bench = Bench(scripted(5, [10, 11, 12, FORK, END], [[END]]), drafts=drafts)
    bench.add("page", PROMPT)
    bench.finish()
    assert bench.worker.starts[1] == ([*PROMPT, 10, 11, 12, CHILD], shared)


@pytest.mark.parametrize("overlapped", [True, False])
def test_a_fork_token_in_a_rejected_draft_does_nothing(overlapped):
    bench = Bench(scripted(5, [10, 11, 12, END], []), drafts=3, accuracy=0, overlapped=overlapped)
    bench.add("page", PROMPT)
    bench.finish()
    assert bench.worker.rejected_forks >= 3
    assert (len(bench.worker.starts), bench.replies["page"].tokens) == (1, [10, 11, 12, END])


def test_a_fork_token_accepted_after_the_end_does_nothing():
    bench = Bench(scripted(5, [10, END, FORK], [[20]]), drafts=3, accuracy=1)
    bench.add("page", PROMPT)
    bench.finish()
    assert (len(bench.worker.starts), bench.replies["page"].tokens) == (1, [10, END])


def test_a_fork_token_among_the_stop_tokens_still_forks():
    bench = Bench(EXAMPLE)
    bench.add("page", PROMPT, stop_token_ids=[FORK, 14])
    bench.finish()
    reply = bench.replies["page"]
    assert (reply.tokens, reply.reason, reply.chunks[-1].stop_reason) == (MERGED[:9], "stop", 14)


def test_a_child_token_takes_the_fork_tokens_logprob():
    bench = Bench(EXAMPLE, drafts=3)
    bench.add("page", PROMPT, logprobs=1)
    bench.finish()
    scores = [chunk.new_logprobs for chunk in bench.replies["page"].chunks if chunk.new_token_ids]
    rows = [row for each in scores for row in zip(*each[:3], strict=True)]
    for token, (ids, logprobs, rank) in zip(MERGED, rows, strict=True):
        sampled, runner_up = (FORK, FORK) if token == CHILD else (token, CHILD)
        assert (list(ids[:2]), logprobs[0], rank) == ([token, runner_up], -sampled, sampled + 1)


def test_each_branch_has_a_seed_of_its_own_that_follows_from_the_requests():
    def seeds(seed):
        bench = Bench(page(3))
        bench.add("page", PROMPT, seed=seed)
        bench.run_until(lambda: len(bench.worker.starts) == 4)
        return {seed, *(request.sampling_params.seed for request in bench.scheduler.running)}

    assert seeds(1) == seeds(1)
    assert len(seeds(1) | seeds(2)) == 8


def test_a_runaway_ends_at_the_limit_on_children():
    bench = Bench(
        lambda tokens: END if CHILD in tokens else FORK,
        drafts=15,
        accuracy=1,
        block_size=128,
        checks=False,
    )
    bench.add("page", PROMPT, max_tokens=4000)
    bench.finish()
    reply = bench.replies["page"]
    assert (reply.tokens, reply.reason) == ([CHILD, END] * 2048, "length")


def test_children_go_first_by_family_and_then_by_number():
    bench = Bench(page(12, length=3), slots=2)
    for first in 1, 2, 3:
        bench.add(str(first), [first, *PROMPT[1:]])
    bench.finish()
    children = [(first, number) for first in (1, 2) for number in range(1, 13)]
    assert started(bench)[:26] == [(1, 0), (2, 0), *children]


def test_only_children_take_the_overflow_slots():
    bench = Bench(page(4, length=40), slots=2, forking={"child_overflow": 3})
    for first in 1, 2, 3:
        bench.add(str(first), [first, *PROMPT[1:]])
    bench.step()
    assert started(bench) == [(1, 0), (2, 0)]
    bench.run_until(lambda: len(bench.scheduler.running) == 5)
    bench.run_until(lambda: (3, 0) in started(bench))
    assert len(bench.scheduler.running) <= 2
    bench.finish()


@pytest.mark.parametrize(("threshold", "roots"), [(0, 1), (0.03, 2), (0.05, 3), (1, 4)])
def test_roots_wait_while_the_cache_is_over_the_threshold_and_children_do_not(threshold, roots):
    bench = Bench(page(2), blocks=101, forking={"root_cache_threshold": threshold})
    for first in range(4):
        bench.add(str(first), [first, *PROMPT[1:]])
    for _ in range(10):
        bench.step()
    assert sorted(started(bench)) == [(first, n) for first in range(roots) for n in range(3)]
    bench.finish()


def test_forked_roots_are_preempted_first_and_children_last_the_newest_of_each_first():
    forking, plain = scripted(5, [FORK] + [10] * 99, [[20] * 99]), scripted(5, [10] * 99, [])
    bench = Bench(lambda tokens: (forking if tokens[0] < 3 else plain)(tokens))
    for first in 1, 2, 3, 4:
        bench.add(str(first), [first, *PROMPT[1:]])
    for _ in range(5):
        bench.step()
    victims = []
    preempt = bench.scheduler._preempt_request

    def noting(request, *args, **kwargs):
        victims.append((request.all_token_ids[0], CHILD in request.all_token_ids))
        preempt(request, *args, **kwargs)

    bench.scheduler._preempt_request = noting
    while bench.scheduler.running:
        bench.pool.get_new_blocks(bench.pool.get_num_free_blocks())
        bench.step()
    assert victims == [(2, False), (1, False), (4, False), (3, False), (2, True), (1, True)]


def test_a_preempted_branch_resumes_from_the_shared_blocks_without_prefix_caching():
    bench = Bench(page(4, prompt_length=40), blocks=28)
    bench.add("page", [1] * 40)
    bench.finish()
    assert bench.preemptions
    assert min(shared for _, shared in bench.worker.starts[1:]) >= 40


@pytest.mark.parametrize("everything", [True, False])
def test_an_abort_frees_the_children_of_a_root_that_has_ended(everything):
    bench = Bench(page(6), slots=3)
    bench.add("page", PROMPT)
    bench.run_until(lambda: "page" not in bench.scheduler.requests)
    assert bench.scheduler.get_request_counts() == (2, 4)
    assert bench.reported_finished == []
    assert [root.request_id for root in bench.abort(None if everything else "page")] == ["page"]
    assert (bench.scheduler.get_request_counts(), bench.blocks_in_use) == ((0, 0), 0)
    bench.finish()
    assert bench.reported_finished == ["page"]


def test_a_child_that_fails_fails_its_family():
    bench = Bench(page(3))
    bench.add("page", PROMPT)
    bench.run_until(lambda: "page" not in bench.scheduler.requests)
    bench.scheduler.encoder_cache_mismatch_reqs.add(bench.scheduler.running[0].request_id)
    bench.finish()
    assert {name: reply.reason for name, reply in bench.replies.items()} == {"page": "error"}


def test_a_pause_that_waits_lets_families_finish_and_admits_no_root():
    bench = Bench(EXAMPLE)
    bench.add("page", PROMPT)
    bench.step()
    bench.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    bench.add("late", PROMPT)
    bench.run_until(lambda: not bench.scheduler.has_requests())
    assert {name: reply.tokens for name, reply in bench.replies.items()} == {"page": MERGED}


def test_an_image_is_encoded_once_though_another_page_wants_its_room():
    bench = Bench(page(3, prompt_length=18), block_size=16, image_room=20)
    for first in 1, 2:
        bench.add(str(first), [first] * 18, images=[(f"image {first}", 1, 16)])
    bench.finish()
    assert bench.worker.encoded == {"image 1": 1, "image 2": 1}
    assert [shared for tokens, shared in bench.worker.starts if CHILD in tokens] == [19, 21, 23] * 2


def test_a_request_whose_images_do_not_fit_together_does_not_wait_for_itself():
    bench = Bench(page(1, prompt_length=24), image_room=8)
    bench.add("page", [1] * 24, images=[("left", 1, 8), ("right", 10, 8)])
    bench.finish()
    assert bench.replies["page"].reason == "stop"


@pytest.mark.parametrize("overlapped", [True, False])
def test_a_child_resumes_from_a_copy_of_the_roots_aligned_recurrent_state(overlapped):
    """The children wait for the root's one slot, long after it has left those states behind."""
    model = page(8, prompt_length=13, layout=(10, 11, FORK))
    bench = Bench(model, recurrent=True, caching=True, slots=1, overlapped=overlapped)
    bench.add("page", [1] * 13)
    bench.finish()
    assert [shared for _, shared in bench.worker.starts[1:]] == [
        fork // 4 * 4 for fork in range(15, 37, 3)
    ]
    assert bench.replies["page"].tokens == bench.expected([1] * 13).merged


@pytest.mark.parametrize("overlapped", [True, False])
def test_children_resume_from_states_that_accepted_drafts_have_crossed(overlapped):
    model = page(8, prompt_length=13, layout=(10, 11, 12, 13, 14, 15, FORK))
    options = {"drafts": 3, "block_size": 8, "slots": 1, "overlapped": overlapped}
    bench = Bench(model, recurrent=True, caching=True, **options)
    bench.add("page", [1] * 13)
    bench.finish()
    assert [shared for _, shared in bench.worker.starts[1:]] == [
        (fork - 1) // 8 * 8 for fork in range(19, 69, 7)
    ]
    assert bench.replies["page"].tokens == bench.expected([1] * 13).merged


def test_a_root_keeps_no_state_that_no_child_can_use():
    bench = Bench(scripted(5, [10] * 200, []), recurrent=True, caching=True)
    bench.add("page", PROMPT)
    bench.run_until(lambda: len(bench.replies["page"].tokens) == 155)
    # Beside the keys and values: the running state, the one before it, and the trunk's newest.
    assert bench.blocks_in_use <= 160 // 4 + 1 + 3


@pytest.mark.parametrize(("room", "chunked"), [(0, True), (8, True), (8, False)])
def test_children_that_start_together_take_only_the_rows_of_the_largest_graph(room, chunked):
    """Four roots fork four times a step. With MTP, each child's first step has two rows."""
    options = {"drafts": 3, "accuracy": 1, "enable_chunked_prefill": chunked}
    model = page(12, prompt_length=100, layout=(FORK,))
    bench = Bench(model, block_size=128, slots=16, graph_prefill_tokens=room, **options)
    for first in range(4):
        bench.add(str(first), [first] * 100)
    bench.finish()
    assert max(bench.rows[1:]) == 16 + room // 4
    for first in range(4):
        assert bench.replies[str(first)].tokens == bench.expected([first] * 100).merged


class Counting(AsyncScheduler):
    added = 0

    def add_request(self, request):
        self.added += 1
        super().add_request(request)


def test_a_users_own_scheduler_runs_every_branch():
    bench = Bench(EXAMPLE, scheduler_cls=Counting)
    bench.add("page", PROMPT)
    bench.finish()
    assert (bench.replies["page"].tokens, bench.scheduler.added) == (MERGED, 3)


@pytest.mark.parametrize("name", ["ForkScheduler", "AsyncForkScheduler"])
def test_a_command_may_name_the_forking_scheduler(name):
    named = f"vllm_ascend_mtp.branching.scheduler.{name}"
    bench = Bench(EXAMPLE, overlapped="Async" in name, scheduler_cls=named)
    bench.add("page", PROMPT)
    bench.finish()
    assert bench.replies["page"].tokens == MERGED


@pytest.mark.parametrize("caching", [True, False])
def test_a_root_that_resumes_in_a_copy_of_its_partial_block_shares_that_copy(caching):
    """The trunk's own partial block never got the root's later tokens."""
    model = page(3, prompt_length=18, layout=(FORK, *[10] * 15))
    bench = Bench(model, block_size=16, image_room=20, caching=caching)
    bench.add("page", [1] * 18, images=[("image", 1, 16)])
    bench.run_until(lambda: len(bench.worker.starts) == 2)
    bench.scheduler.running.remove(root := bench.scheduler.requests["page"])
    bench.scheduler._preempt_request(root, 0)
    bench.finish()
    assert [shared for _, shared in bench.worker.starts] == [0, 18, 18, 34, 50]
    assert bench.replies["page"].tokens == bench.expected([1] * 18).merged
