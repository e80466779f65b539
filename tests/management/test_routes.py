"""Each route and RPC that manages a server works or is refused, and the server goes on.

It has two workers, since vLLM loses count of their replies when one of them raises. Its model has
an indexer and the fused prolog, and starts with random weights, so a stale tensor spoils the text.
"""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from safetensors.torch import load_file, save_file

from tests.demo_checkpoint import derived
from tests.harness.layouts import EP, TP2
from tests.harness.server import Server, mtp
from tests.harness.trial import run_trial
from tests.management.calls import DRAFTS, JOBS, ONE_GRAPH, SMALL, call, checksums, refused, reload
from vllm_ascend_mtp.reference.judge import Judge

pytestmark = [pytest.mark.slow, pytest.mark.ranks]

PROMPT = JOBS[0][0]


@pytest.fixture(scope="module")
def model():
    return derived("deepseek-v3.2-wide")


@pytest.fixture(scope="module")
def wide_judge(model):
    return Judge(model)


@pytest.fixture(scope="module")
def managed(model, wide_judge):
    flags = *mtp(DRAFTS), *SMALL, *ONE_GRAPH, *TP2, *EP, "--load-format", "dummy"
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with Server(model, *flags, "--num-gpu-blocks-override", 16, env=env) as server:
        server.built = server.rpc("builds")
        server.babble = [(JOBS[2][0], server.generate(JOBS[2][0], 8))]
        server.rpc("reload_weights")
        yield server


@pytest.fixture(scope="module")
def check_serving(managed, wide_judge):
    def check():
        assert wide_judge.verdict([(PROMPT, managed.generate(PROMPT, 8))]).within_margin == 1
        assert len(set(managed.rpc("pid"))) == 2  # No rank answers with an earlier call's reply.

    return check


def get(server, route):
    return requests.get(server.url + route, timeout=120)


def test_reloaded_weights_and_drafts_are_right_in_the_same_graphs(managed, wide_judge):
    assert wide_judge.verdict(managed.babble).within_margin < 0.5
    run_trial(managed, wide_judge, DRAFTS, JOBS).check()
    assert managed.rpc("builds") == managed.built
    assert [ledger["eager_decode_steps"] for ledger in managed.rpc("step_ledger")] == [0, 0]


def test_a_bad_checkpoint_is_refused_before_any_weight_changes(
    managed, model, check_serving, tmp_path
):
    before, bad = checksums(managed), shutil.copytree(model, tmp_path / "bad")
    file, config = bad / "model.safetensors", json.loads((model / "config.json").read_text())
    others = {name: -tensor for name, tensor in load_file(file).items()}
    refused(reload(managed, tmp_path / "absent"), "weights_path", "not a folder")
    refused(reload(managed, tmp_path), "no config.json")

    last = "model.layers.2.mlp.experts.15.up_proj.weight"  # Only the second rank needs it.
    save_file({name: tensor for name, tensor in others.items() if name != last}, file)
    refused(reload(managed, bad), "lacks", "layers.2", "w13_weight", "No weight has changed")
    save_file(others | {"model.norm.weight": others["model.norm.weight"][:5].clone()}, file)
    refused(reload(managed, bad), "cannot be loaded", "[5]")
    file.write_bytes(file.read_bytes()[:-10])
    refused(reload(managed, bad), "cannot be read", "not fully covered")
    save_file(others, file)
    (bad / "config.json").write_text(json.dumps(config | {"rope_theta": 5}))
    refused(reload(managed, bad), "changes rope_theta")
    refused(call(managed, "reload_weights", is_checkpoint_format=False), "is_checkpoint_format")
    assert checksums(managed) == before
    check_serving()


def test_a_paused_request_outlives_a_reset_and_a_reload(managed, wide_judge):
    before, steps = checksums(managed), managed.metric("ascend_all_steps_total")
    memory = managed.rpc("memory")
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(managed.generate, PROMPT, 100)
        while managed.metric("ascend_all_steps_total") == steps:
            time.sleep(0.02)
        refused(call(managed, "reload_weights"), "running requests", "/pause")
        refused(managed.post("/sleep"), "--enable-sleep-mode")  # vLLM would first abort it.
        assert managed.post("/pause?mode=keep&clear_cache=false").ok
        assert not output.done()
        assert managed.post("/weight_checker", action="reset").ok
        assert checksums(managed) != before
        managed.rpc("reload_weights")
        assert checksums(managed) == before
        assert managed.post("/resume").ok
        assert len(output.result()) == 100
        assert wide_judge.verdict([(PROMPT, output.result())]).within_margin == 1
    for then, now in zip(memory, managed.rpc("memory"), strict=True):
        assert now["allocated"] - then["allocated"] < 1 << 20


def test_what_is_not_supported_is_refused(managed, check_serving, tmp_path):
    for route, body, flag in (
        ("/sleep?level=2", {}, "--enable-sleep-mode"),
        ("/release_kv_cache_memory", {}, "--enable-sleep-mode"),
        ("/init_weight_transfer_engine", {"init_info": {}}, "--weight-transfer-config"),
        ("/start_weight_update", {}, "--weight-transfer-config"),
        ("/start_draft_weight_update", {}, "--weight-transfer-config"),
        ("/update_weights", {"update_info": {}}, "--weight-transfer-config"),
        ("/finish_weight_update", {}, "--weight-transfer-config"),
        ("/shutdown_weight_transfer_engine", {}, "--weight-transfer-config"),
        ("/scale_elastic_ep", {"new_data_parallel_size": 2}, "--enable-elastic-ep"),
    ):
        refused(managed.post(route, **body), flag)
    adapter = managed.post("/v1/load_lora_adapter", lora_name="new", lora_path=str(tmp_path))
    assert not adapter.ok
    assert "--enable-lora" in adapter.text
    refused(call(managed, "save_sharded_state", str(tmp_path)), "saving weights")
    refused(call(managed, "update_config", {"model_config": {"max_model_len": 9}}), "model_config")
    refused(call(managed, "load_model"), "the engine's own")
    refused(call(managed, "relaod_weights"), "no method 'relaod_weights'")
    assert "TypeError" in call(managed, "step_ledger", "too many").text
    assert "--profiler-config" in call(managed, "profile").text
    assert not list(tmp_path.iterdir())
    assert get(managed, "/is_sleeping").json() == {"is_sleeping": False}
    check_serving()


def test_the_other_routes_work(managed, check_serving):
    caches = managed.rpc("cache_checksum")
    assert get(managed, "/health_generate").ok
    assert managed.rpc("cache_checksum") == caches
    for stop, start in ("/sleep?level=0", "/wake_up"), ("/pause?mode=wait", "/resume"):
        assert managed.post(stop).ok
        assert get(managed, "/health_generate").status_code == 503
        assert managed.post(start).ok
    assert managed.post("/reset_prefix_cache").json() == {"success": True}
    for route in "/reset_mm_cache", "/reset_encoder_cache", "/abort_requests":
        assert managed.post(route).ok, route
    assert managed.post("/update_weight_version", new_version="two").ok
    assert get(managed, "/weight_info").json() == {"weight_version": "two"}
    assert get(managed, "/get_world_size").json() == {"world_size": 2}
    assert get(managed, "/server_info?config_format=json").ok
    assert call(managed, "update_config", {"load_config": {"load_format": "auto"}}).ok
    assert "DeepseekV" in managed.rpc("get_model_inspection")[0]
    check_serving()
