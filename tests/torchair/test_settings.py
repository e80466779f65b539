"""torchair's settings, and what tells one cache of compiled graphs from another."""

import shutil

import pytest
import torch
import torch_npu
import vllm
from vllm import EngineArgs

from vllm_ascend_mtp.graphs import cache
from vllm_ascend_mtp.graphs.cache import GraphCache, fingerprint, round_for_cached_graphs


def configure(model, drafts=3, settings=None, speculation=None, **arguments):
    return EngineArgs(
        str(model),
        speculative_config={
            "method": "mtp",
            "num_speculative_tokens": drafts,
            **(speculation or {}),
        },
        additional_config={"torchair_graph_config": settings or {"enabled": True}},
        **arguments,
    ).create_engine_config()


@pytest.fixture(scope="module")
def config(demo_model):
    return configure(demo_model)


@pytest.fixture(autouse=True)
def first_rank(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setenv("TORCHAIR_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": True}, "must be an object"),
        ({"settings": {"enable": True}}, 'Did you mean "enabled"'),
        ({"settings": {"enabled": "yes"}}, "Use true or false"),
        ({"settings": {"enabled": True, "graph_batch_sizes": 4}}, "positive request counts"),
        ({"settings": {"enabled": True, "graph_batch_sizes": [0]}}, "positive request counts"),
        ({"settings": {"use_cached_graph": True}}, 'Add "enabled": true'),
        ({"enforce_eager": True}, "Remove one of the two"),
    ],
)
def test_bad_settings_are_refused(demo_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        configure(demo_model, **arguments)


def test_the_same_arguments_find_the_same_cache(demo_model, config):
    assert fingerprint(configure(demo_model)) == fingerprint(config)


@pytest.mark.parametrize(
    "change",
    [
        {"drafts": 2},
        {"speculation": {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}},
        {"tensor_parallel_size": 2},
        {"prefill_context_parallel_size": 2},
        {"enable_expert_parallel": True},
        {"max_num_seqs": 5},
        {"block_size": 32},
    ],
    ids=str,
)
def test_another_layout_has_another_cache(demo_model, config, change):
    assert fingerprint(configure(demo_model, **change)) != fingerprint(config)


def test_another_model_at_the_same_path_has_another_cache(demo_model, tmp_path):
    model = shutil.copytree(demo_model, tmp_path / "model")
    before, file = fingerprint(configure(model)), model / "config.json"
    file.write_text(file.read_text().replace('"rms_norm_eps": ', '"rms_norm_eps": 1'))
    assert fingerprint(configure(model)) != before


def test_other_libraries_ranks_and_cache_sizes_have_another_cache(config, monkeypatch, tmp_path):
    seen = {fingerprint(config)}
    for owner, name, value in [
        (vllm, "__version__", "0"),
        (torch, "__version__", "0"),
        (torch_npu, "__version__", "0"),
        (torch_npu.npu.utils, "get_cann_version", lambda: "0"),
        (cache, "_PACKAGE", tmp_path),
        (torch.distributed, "get_rank", lambda: 1),
        (config.cache_config, "num_gpu_blocks", 11),
    ]:
        monkeypatch.setattr(owner, name, value)
        assert fingerprint(config) not in seen, name
        seen.add(fingerprint(config))


def test_the_kv_cache_keeps_its_size_when_free_memory_wobbles():
    free = 21_000_000_000
    assert round_for_cached_graphs(free - 10_000_000) == round_for_cached_graphs(free + 10_000_000)
    assert 0.98 * free < round_for_cached_graphs(free) <= free


def test_what_an_interrupted_compilation_left_is_removed(config):
    def interrupt():
        with GraphCache(config).folder("target_1") as folder:
            (folder / "half").write_text("a graph")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt()
    with GraphCache(config).folder("target_1") as folder:
        assert list(folder.iterdir()) == []


def test_a_cache_folder_that_cannot_be_made_is_refused(config, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ValueError, match="Set TORCHAIR_CACHE_HOME to a writable folder"):
        GraphCache(config)
