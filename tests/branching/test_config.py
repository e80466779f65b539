"""Which models fork, the settings, and what is refused."""

from dataclasses import replace

import pytest
from vllm.config import KVTransferConfig
from vllm.v1.core.sched.scheduler import Scheduler

from tests.branching.bench import CHILD, configure
from vllm_ascend_mtp.branching.scheduler import ForkScheduler
from vllm_ascend_mtp.config.settings import ForkSettings, Settings
from vllm_ascend_mtp.scheduler import extended

THRESHOLD, OVERFLOW = "VLLM_FORK_PARENT_KV_CACHE_THRESHOLD", "VLLM_FORK_CHILD_RUNNING_OVERFLOW"


def forking(**settings):
    return {"additional_config": {"forking": settings}}


@pytest.mark.parametrize("missing", ["fork_token_id", "child_token_id"])
def test_a_model_without_both_tokens_keeps_vllms_scheduler_and_its_slots(missing):
    config = configure(hf_overrides={missing: None}, max_num_seqs=4, **forking(child_overflow=2))
    assert not issubclass(extended(Scheduler, config), ForkScheduler)
    assert config.scheduler_config.max_num_seqs == 4


@pytest.mark.parametrize(("role", "slots"), [("kv_producer", 4), ("kv_consumer", 6)])
def test_only_the_decode_server_forks(role, slots):
    transfer = KVTransferConfig("MooncakeConnector", kv_role=role)
    config = configure(kv_transfer_config=transfer, max_num_seqs=4, **forking(child_overflow=2))
    assert issubclass(extended(Scheduler, config), ForkScheduler) == (role == "kv_consumer")
    assert config.scheduler_config.max_num_seqs == slots


def test_naming_the_forking_scheduler_for_a_model_that_does_not_fork_is_refused():
    with pytest.raises(ValueError, match=r"needs a model that forks.*Remove --scheduler-cls"):
        extended(ForkScheduler, configure(hf_overrides={"fork_token_id": None}))


def test_overflow_enlarges_the_batch_and_the_graphs_once():
    config = replace(configure(max_num_seqs=4, max_num_active_seqs=3, **forking(child_overflow=9)))
    scheduler = config.scheduler_config
    assert (scheduler.max_num_seqs, scheduler.max_num_active_seqs) == (13, 12)
    assert max(config.compilation_config.decode_cudagraph_capture_request_sizes) == 13


def test_the_originals_variables_are_read_and_the_flag_wins(monkeypatch):
    assert Settings.of(configure()).forking == ForkSettings(0.2, 0, 2048)
    monkeypatch.setenv(THRESHOLD, " .5")
    monkeypatch.setenv(OVERFLOW, "7")
    assert Settings.of(configure(fail_on_environ_validation=True)).forking == ForkSettings(0.5, 7)
    assert Settings.of(configure(**forking(child_overflow=1))).forking == ForkSettings(0.5, 1)


@pytest.mark.parametrize(
    ("name", "value"), [(THRESHOLD, "20%"), (THRESHOLD, "nan"), (OVERFLOW, "-1"), (OVERFLOW, "1.5")]
)
def test_a_bad_variable_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}.*{value}.*Use a"):
        configure()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (forking(max_children=0), "max_children.*1 or more"),
        (forking(root_cache_threshold=20), "root_cache_threshold.*from 0 to 1"),
        (forking(child_overflow=True), "child_overflow.*whole number"),
        (forking(child_overflow=10**6), "overflow of 1000000.*--max-num-batched-tokens"),
        ({"hf_overrides": {"fork_token_id": 100}}, "fork_token_id is 100.*below 100"),
        ({"hf_overrides": {"child_token_id": [1]}}, r"child_token_id is \[1\]"),
        ({"hf_overrides": {"fork_token_id": CHILD}}, "are the same token"),
    ],
)
def test_what_cannot_work_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        configure(**arguments)
