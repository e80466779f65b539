"""The variables that get a default, and those that are refused before any weight loads."""

import os
from types import SimpleNamespace

import pytest
from vllm import envs
from vllm.config import ProfilerConfig
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector
from vllm.ray.ray_env import get_env_vars_to_copy

from tests.harness.command import config_of
from vllm_ascend_mtp.compat import rebindings
from vllm_ascend_mtp.transfer.rank import TransferRank
from vllm_ascend_mtp.worker.worker import AscendWorker

NPU, GENERIC, TIMEOUT = "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "ASCEND_TRANSFER_TIMEOUT"
EXPANDABLE, PINNED = "expandable_segments:True", "pin_memory_expandable_segments:True"
AGAINST_CAPTURE = [
    ("TASK_QUEUE_ENABLE", "2"),
    ("ASCEND_LAUNCH_BLOCKING", "1"),
    ("PYTORCH_NO_NPU_MEMORY_CACHING", "1"),
    (NPU, f"{EXPANDABLE}, {PINNED}"),
    (GENERIC, PINNED),
]


class Started(Exception):
    """Carries the environment in which a library would have started."""


def start(*_, **__):
    raise Started(dict(os.environ))


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    ours = NPU, GENERIC, TIMEOUT, "HCCL_RDMA_"
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    monkeypatch.setattr(os, "environ", kept)
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {NPU: EXPANDABLE}),
        ({NPU: ""}, {NPU: EXPANDABLE}),
        ({NPU: "page_size:1g"}, {NPU: f"page_size:1g,{EXPANDABLE}"}),
        ({NPU: PINNED}, {NPU: f"{PINNED},{EXPANDABLE}"}),
        ({GENERIC: "page_size:1g"}, {GENERIC: f"page_size:1g,{EXPANDABLE}"}),
        ({NPU: "expandable_segments:False"}, None),
        ({GENERIC: "expandable_segments:False"}, None),
        ({NPU: "page_size:1g, max_split_size_mb:256"}, None),
        ({NPU: "garbage_collection_threshold:0.8"}, None),
    ],
)
def test_a_worker_expands_segments_unless_the_user_chose(demo_model, monkeypatch, given, expected):
    """Ray gives a worker `given` late, so the default is set just before the device is used."""
    monkeypatch.setattr(rebindings, "apply", start)
    config_of(demo_model)
    assert not {NPU, GENERIC} & set(os.environ)
    os.environ.update(given)
    with pytest.raises(Started) as started:
        AscendWorker.init_device(
            SimpleNamespace(_uses_graphs=False, profiler_config=ProfilerConfig())
        )
    (seen,) = started.value.args
    assert {name: seen[name] for name in (NPU, GENERIC) if name in seen} == (expected or given)


@pytest.mark.parametrize(
    ("given", "milliseconds"),
    [
        ({}, "33064"),  # Seven attempts of 4.096 us * 2**20, and three seconds.
        ({"HCCL_RDMA_TIMEOUT": "17", "HCCL_RDMA_RETRY_CNT": "2"}, "4073"),
        ({TIMEOUT: "5000"}, "5000"),
    ],
)
def test_mooncake_waits_for_the_cards_retries(monkeypatch, given, milliseconds):
    monkeypatch.setattr(mooncake_connector.MooncakeConnectorWorker, "__init__", start)
    os.environ.update(given)
    with pytest.raises(Started) as started:
        TransferRank(None, "engine", None)
    assert started.value.args[0][TIMEOUT] == milliseconds


def test_a_users_values_reach_the_engines_that_ray_starts(demo_model):
    given = {NPU: "expandable_segments:False", TIMEOUT: "5000", "MAX_PATCHES_WITH_RESIZE": "1"}
    os.environ.update(given)
    config_of(demo_model)
    assert given.keys() <= get_env_vars_to_copy()


@pytest.mark.parametrize(("name", "value"), AGAINST_CAPTURE)
def test_what_breaks_capture_is_refused_only_with_graphs(demo_model, name, value):
    os.environ[name] = value
    with pytest.raises(ValueError, match=f"captured with .*{name}.*--enforce-eager"):
        config_of(demo_model)
    for flags in (["--enforce-eager"], ["--compilation-config", '{"cudagraph_mode":"NONE"}']):
        assert config_of(demo_model, *flags).compilation_config.cudagraph_mode.name == "NONE"


@pytest.mark.parametrize(
    "extra",
    [
        '"num_workers":"four"',
        '"num_workers":0',
        '"kv_lease_duration":"30s"',
        '"kv_lease_duration":0',
    ],
)
def test_a_bad_number_for_mooncake_is_refused(demo_model, extra):
    connector = '"kv_connector":"MooncakeConnectorV1","kv_role":"kv_producer"'
    transfer = f'{{{connector},"kv_connector_extra_config":{{{extra}}}}}'
    with pytest.raises(ValueError, match=extra.split('"')[1] + " is "):
        config_of(demo_model, "--kv-transfer-config", transfer)


@pytest.mark.parametrize(
    "name",
    [
        "HCCL_BUFFSIZE",
        "HCCL_RDMA_TIMEOUT",
        "ASCEND_RT_VISIBLE_DEVICES",
        "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT",
    ],
)
def test_a_number_that_cannot_be_read_names_its_variable(demo_model, name):
    os.environ[name] = "1G"
    with pytest.raises(ValueError, match=f"{name} .*'1G'"):
        config_of(demo_model)


@pytest.mark.parametrize("name", ["VLLM_BATCH_INVARIANT", "VLLM_MLA_DISABLE"])
def test_a_mode_that_needs_other_kernels_is_refused_by_its_name(demo_model, name):
    os.environ[name] = "0"
    config_of(demo_model)
    os.environ[name] = "1"
    with pytest.raises(ValueError, match=f"is not supported. Unset {name}"):
        config_of(demo_model)
