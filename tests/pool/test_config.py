"""What becomes of a pool's settings before any worker starts."""

import json

import pytest

from tests.harness.command import config_of
from tests.migration.commands import mooncake
from tests.pool.master import Master, beside, pool_entry
from vllm_ascend_mtp.config.outcomes import recorded
from vllm_ascend_mtp.config.pool import hands_over, has_pool
from vllm_ascend_mtp.config.settings import Settings

PREFILL, DECODE = (mooncake(role, 30100, (1, 1), (1, 1)) for role in ("producer", "consumer"))


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(written := Master(tmp_path).file))
    return written


def configure(model, settings, *flags):
    config = config_of(model, "--kv-transfer-config", json.dumps(settings), *flags)
    config.__post_init__()  # As the engine's own process does.
    return config


@pytest.mark.parametrize(
    ("settings", "role", "policy"),
    [
        (pool_entry(), "kv_both", "recompute"),
        (pool_entry("consumer"), "kv_both", "fail"),
        (beside(PREFILL), "kv_producer", "recompute"),
        (beside(DECODE), "kv_consumer", "fail"),
        (beside(DECODE, consumer_is_to_load="true"), "kv_consumer", "recompute"),
    ],
)
def test_a_pool_leaves_the_role_alone_and_fails_no_load(demo_model, file, settings, role, policy):
    config = configure(demo_model, settings)
    transfer = config.kv_transfer_config
    assert (has_pool(config), hands_over(config)) == (True, role != "kv_both")
    assert (transfer.kv_role, transfer.kv_load_failure_policy) == (role, policy)
    assert bool(Settings.of(config).graph_prefill_tokens) == (role != "kv_consumer")


def test_the_hand_over_beside_a_pool_is_still_checked(demo_model, file):
    with pytest.raises(ValueError, match="num_workers is '4'"):
        configure(demo_model, beside(mooncake("producer", 30100, (1, 1), num_workers="4")))


def test_no_setting_of_a_pool_is_refused(demo_model, file):
    odd = {"use_layerwise": True, "consumer_is_to_lod": True, "consumer_is_to_put": "maybe"}
    config = configure(demo_model, beside(DECODE, load_async=True, **odd))
    assert has_pool(config)
    assert {entry.name for entry in recorded(config) if entry.outcome == "ignored"} == set(odd)


@pytest.mark.parametrize(
    ("content", "extra", "flags", "reason"),
    [
        ("unset", {}, (), "MOONCAKE_CONFIG_PATH is not set"),
        ("{", {}, (), "mooncake.json is not valid JSON"),
        ("\ufeff{}", {}, (), "byte order mark"),
        ("{}", {}, (), "has no master_server_address"),
        ('{"global_segment_size": "much"}', {}, (), "cannot be used"),
        (None, {"backend": "memcache"}, (), "has only mooncake"),
        (None, {}, ("-tp", 2, "-dcp", 2), "context parallelism"),
    ],
)
def test_a_pool_that_cannot_be_used_gets_a_warning(
    demo_model, file, monkeypatch, caplog, content, extra, flags, reason
):
    if content == "unset":
        monkeypatch.delenv("MOONCAKE_CONFIG_PATH")
    elif content:
        file.write_text(content)
    assert configure(demo_model, pool_entry(**extra), *flags).kv_transfer_config is None
    assert caplog.text.count(reason) == 1
    prefill = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer"}
    transfer = configure(demo_model, beside(prefill, **extra), *flags).kv_transfer_config
    assert transfer.kv_connector == "MooncakeConnectorV1"
