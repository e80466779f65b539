"""Races that a prompt device hides, planted in a real server on a late one."""

import re
from contextlib import suppress

import pytest

from tests.harness.layouts import check, serve
from tests.harness.server import LATE, mtp
from tests.harness.trial import mixed_jobs, run_trial
from tests.transfer.pair import Routed, Side, check_caches_are_equal, check_hand_overs, together
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = pytest.mark.simulated

# Whether one load meets a race depends on how its requests happen to be batched.
ATTEMPTS = 10


def test_the_main_job_is_right_on_a_late_device(demo_model, judge):
    with serve(demo_model, 3, env={LATE: "2"}) as server:
        check(server, judge, 3, ranks=1)


def endings_in_a_row(seed):
    """The batch changes at every step, so a step's upload is overwritten by the next one's."""
    return [(prompt_ids(5 + each, 10 * seed + each), 8 + 3 * each) for each in range(7)]


def test_an_upload_that_is_overwritten_goes_wrong_only_on_a_late_device(demo_model, judge):
    """The step reads another step's numbers, so which rule it breaks depends on the batches."""

    def load(server):
        for seed in range(ATTEMPTS):
            run_trial(server, judge, 3, endings_in_a_row(seed)).check_tokens()

    fault = "uploads_share_one_pinned_buffer"
    with serve(demo_model, 3, env={LATE: ""}, fault=fault) as prompt:
        load(prompt)
    with serve(demo_model, 3, env={LATE: "2"}, fault=fault) as late, pytest.raises(AssertionError):
        load(late)


def test_an_update_that_overtakes_a_replay_breaks_a_rule_of_the_device(demo_model):
    # Whichever of the two the device runs second finds that they were in no order.
    # Or the replay before resets the event after the update has recorded it.
    rule = (
        "must not overtake the previous replay|a replay must wait for the update"
        "|an ExternalEvent that has not been recorded"
    )
    fault = "updates_do_not_wait_for_the_last_replay"
    with serve(demo_model, 3, env={LATE: "2"}, fault=fault) as server:
        with suppress(AssertionError):
            for seed in range(ATTEMPTS):  # Attention is rebound again and again.
                server.generate_all(mixed_jobs(3, seed, ordinary=0))
        first_broken = re.search("(Ascend contract broken|IndexError): .*", server.log)
        assert first_broken, "the race broke no rule"
        assert re.search(rule, first_broken[0]), first_broken[0]


def test_tokens_that_are_copied_out_too_early_are_caught_by_the_judge(demo_model, judge):
    fault = "tokens_are_copied_out_without_a_wait"
    with serve(demo_model, 3, env={LATE: "2"}, fault=fault) as server:
        trial = run_trial(server, judge, 3, [(prompt_ids(120, seed=1), 200)])
    with pytest.raises(AssertionError, match="outside the margin"):
        trial.check_tokens()


@pytest.mark.ranks
def test_a_hand_over_is_right_on_late_devices(demo_model, judge):
    prefill = Side(demo_model, "producer", *mtp(1), env={LATE: "2"})
    decode = Side(demo_model, "consumer", *mtp(3), env={LATE: "3"})
    with together(prefill, decode), Routed(prefill, decode) as front:
        check_hand_overs(front, judge, seed=400, ordinary=2)
        check_caches_are_equal(front, seed=401)
