"""Without the sequence-parallel restore or the warm-up, serving fails."""

from functools import partial

import pytest

from tests.harness.layouts import DP2, EP, FEW_GRAPHS, TP2
from tests.harness.server import Server, mtp
from tests.harness.trial import CHUNKED, run_trial
from vllm_ascend_mtp.reference.language import prompt_ids

pytestmark = [pytest.mark.simulated, pytest.mark.ranks]


def test_the_drafter_needs_its_scattered_tokens_restored(demo_model, judge):
    flags = *mtp(3), *CHUNKED, *FEW_GRAPHS, *TP2, *DP2, *EP
    jobs = [(prompt_ids(length, seed=length), 40) for length in (5, 31, 70)]
    with Server(demo_model, *flags, fault="drafter_keeps_its_own_tokens_only") as server:
        trial = run_trial(server, judge, 3, jobs)
    trial.check_tokens()
    with pytest.raises(AssertionError, match="acceptance is off"):
        trial.check_acceptance()


@pytest.mark.parametrize("fault", ["", "no_logits_warm_up"], ids=["warmed_up", "cold"])
def test_the_logits_gather_is_warmed_up_at_its_largest(demo_model, fault):
    # With so few rows, no other message is as large as the logits of a prompt.
    limits = "--max-num-seqs", 1, "--max-num-batched-tokens", 128, "--max-model-len", 256
    settings = "--additional-config", '{"graph_prefill_tokens": 0}'
    with Server(demo_model, *mtp(1), *limits, *settings, *TP2, fault=fault) as server:
        ask = partial(server.generate, prompt_ids(128, seed=0), 4, prompt_logprobs=0)
        if fault:
            with pytest.raises(AssertionError):
                ask()
            assert "came after serving began" in server.log
        else:
            assert len(ask()) == 4
