"""Races that a prompt device hides, planted in a real server on a late one."""

import pytest

from tests.harness.layouts import check, serve
from tests.harness.server import LATE, mtp
from tests.harness.trial import mixed_jobs, run_trial
from tests.transfer.pair import Routed, Side, check_caches_are_equal, check_hand_overs, together

pytestmark = pytest.mark.simulated

# By the judge or by a rule of the device, depending on how the requests happen to be batched.
CAUGHT = "outside the margin|acceptance is off|InternalServerError"


def test_the_main_job_is_right_on_a_late_device(demo_model, judge):
    with serve(demo_model, 3, env={LATE: "2"}) as server:
        check(server, judge, 3, ranks=1)


@pytest.mark.parametrize(
    "fault",
    [
        "uploads_share_one_pinned_buffer",
        "updates_do_not_wait_for_the_last_replay",
        "tokens_are_copied_out_without_a_wait",
    ],
)
def test_a_race_is_caught(demo_model, judge, fault):
    server = serve(demo_model, 3, env={LATE: "2"}, fault=fault)
    with server, pytest.raises(AssertionError, match=CAUGHT):
        run_trial(server, judge, 3, mixed_jobs(3, ordinary=0)).check()


@pytest.mark.ranks
def test_a_block_is_sent_only_when_it_is_written(demo_model, judge):
    sound = Side(demo_model, "producer", *mtp(1), env={LATE: "2"})
    hasty = Side(
        demo_model, "producer", *mtp(1), env={LATE: "2"}, fault="blocks_are_sent_without_a_wait"
    )
    decode = Side(demo_model, "consumer", *mtp(3), env={LATE: "3"})
    with together(sound, hasty, decode):
        with Routed(sound, decode) as front:
            check_hand_overs(front, judge, seed=400, ordinary=2)
            check_caches_are_equal(front, seed=401)
        with (
            Routed(hasty, decode) as front,
            pytest.raises(AssertionError, match=r"differ: .*layers\.2"),
        ):
            check_caches_are_equal(front, seed=402)
