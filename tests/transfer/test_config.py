"""`--kv-transfer-config` is taken as operators write it, or refused before any weight loads."""

import json
import sys

import pytest
from vllm import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.demo_checkpoint import derived
from vllm_ascend_mtp.transfer.hosts import PrefillHosts

DCP = "--tensor-parallel-size", "2", "--decode-context-parallel-size", "2"
PP2 = "--pipeline-parallel-size", "2"


def configure(model, *flags, extra=None, **transfer):
    transfer = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer"} | transfer
    transfer["kv_connector_extra_config"] = extra or {}
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = "--model", str(model), *flags, "--kv-transfer-config", json.dumps(transfer)
    return EngineArgs.from_cli_args(parser.parse_args(flags)).create_engine_config()


@pytest.mark.parametrize("port", ["30100", 30100])
def test_an_operators_config_is_accepted(demo_model, port):
    sizes = {"prefill": {"dp_size": 1, "tp_size": 2}, "decode": {"dp_size": 32, "tp_size": 1}}
    config = configure(
        demo_model,
        *DCP,
        kv_port=port,
        engine_id="0",
        kv_connector_module_path="vllm_ascend.distributed.mooncake_connector",
        extra=sizes | {"use_ascend_direct": True},
    )
    assert (config.kv_transfer_config.kv_port, config.kv_transfer_config.engine_id) == (30100, "0")
    assert config.parallel_config.cp_kv_cache_interleave_size == 128


@pytest.mark.parametrize(
    ("flags", "transfer", "message"),
    [
        ((), {"kv_connector": "NixlConnector"}, "'NixlConnector' is not supported.*Mooncake"),
        ((), {"kv_connector_module_path": "mine"}, "Remove kv_connector_module_path"),
        ((), {"kv_role": "kv_both"}, "kv_both is not supported"),
        ((), {"kv_port": 70000}, "kv_port is 70000"),
        ((), {"extra": {"prefil": {}}}, "no setting 'prefil'"),
        ((), {"extra": {"prefill_hosts": "p0"}}, "prefill_hosts is 'p0'. List names"),
        ((), {"extra": {"prefill_hosts": ["p0:80"]}}, "prefill_hosts holds 'p0:80'"),
        ((), {"extra": {"prefill_hosts": ["10.0.0.7/8"]}}, "has host bits set"),
        ((), {"extra": {"prefill": {"tp_size": 8}}}, "tp_size as 8, and this server has 1"),
        ((*DCP, "--cp-kv-cache-interleave-size", "1"), {}, "block size, 128, not by 1"),
        ((*DCP, "--cp-kv-cache-interleave-size", "64"), {}, "block size, 128, not by 64"),
    ],
)
def test_what_cannot_work_is_refused(demo_model, flags, transfer, message):
    with pytest.raises(ValueError, match=message):
        configure(demo_model, *flags, **transfer)


def test_d_may_reach_only_the_hosts_that_are_listed(demo_model):
    listed = {"prefill_hosts": ["P0.cluster", "10.1.0.0/16", "fd00::7"]}
    hosts = PrefillHosts(configure(demo_model, kv_role="kv_consumer", extra=listed))
    for url in "http://p0.cluster:1", "http://10.1.2.3:1", "tcp://[fd00::7]:1":
        assert hosts.fault(url) is None
    for url in "http://10.2.0.1:1", "http://10.1.2.3@p1", "http://p0.cluster.p1", "10.1.2.3", "[":
        assert "prefill_hosts" in hosts.fault(url)


def test_a_missing_transfer_engine_is_named(demo_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(ValueError, match="Install mooncake-transfer-engine-npu"):
        configure(demo_model)


def test_a_pipeline_on_a_prefill_server_is_eager(demo_model):
    assert configure(demo_model, *PP2).compilation_config.cudagraph_mode.name == "NONE"


@pytest.mark.parametrize(
    ("flags", "role", "partition", "message"),
    [
        ((), "kv_consumer", None, "only a prefill server"),
        (("-cc.cudagraph_mode=FULL",), "kv_producer", None, "with graphs. Remove cudagraph_mode"),
        (("--pipeline-parallel-size", "3"), "kv_producer", None, "would have no layer"),
        ((), "kv_producer", "2,0", "would have no layer"),
        ((), "kv_producer", "1,2", "VLLM_PP_LAYER_PARTITION does not fit"),
    ],
)
def test_other_pipelines_are_refused(demo_model, monkeypatch, flags, role, partition, message):
    if partition:
        monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", partition)
    with pytest.raises(ValueError, match=message):
        configure(demo_model, *PP2, *flags, kv_role=role)


@pytest.mark.slow
def test_a_stage_of_glm_4_without_experts_is_refused():
    with pytest.raises(ValueError, match="a layer with experts in every stage"):
        configure(derived("glm-4"), *PP2)
