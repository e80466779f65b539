"""The int8 caches: what is refused, what is loaded, and a dense model through the engine."""

import shutil

import numpy as np
import pytest
import torch

from tests.demo_checkpoint import derived
from tests.harness.command import config_of
from tests.harness.layouts import DCP2, DEEP, INT8_INDEXER, INT8_LATENT, TP2, serve
from tests.harness.server import mtp
from tests.harness.trial import check_decoding_stays_in_graphs, run_trial
from tests.matrix.trial import judge_of
from tests.quantization.test_damaged import change_description, change_tensors
from vllm_ascend_mtp.attention.window import Window
from vllm_ascend_mtp.compat.zeroer import BlockZeroer
from vllm_ascend_mtp.config import caches
from vllm_ascend_mtp.quantization.checkpoint import Checkpoint
from vllm_ascend_mtp.quantization.loader import _load_cache_scales
from vllm_ascend_mtp.reference.language import prompt_ids

KEYS = "--additional-config", '{"enable_sparse_li_c8": true, "enable_sparse_sfa_c8": true}'
SCALED = "deepseek-v3", "W8A8", True
FIRST, SECOND = (f"model.layers.{index}.self_attn" for index in range(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (("deepseek-v3", "W8A8"), INT8_LATENT, "a ModelSlim checkpoint with fa_k.scale"),
        (("glm-4",), INT8_LATENT, "a model with latent attention"),
        (SCALED, INT8_INDEXER, "no indexer"),
        (SCALED, (*INT8_LATENT, "--block-size", 64), "--block-size 128"),
        (SCALED, (*INT8_LATENT, *TP2, *DCP2), "without DCP"),
        (SCALED, (*INT8_LATENT, *mtp(8)), "at most 7 draft tokens"),
        (SCALED, (*INT8_LATENT, *mtp(5), *DEEP), "--async-scheduling-depth 2 or less"),
        (SCALED, (*INT8_LATENT, "--kv-cache-dtype-skip-layers", 0), "cannot be exempted"),
        (("glm-5.2",), (*KEYS, "--kv-cache-dtype-skip-layers", 0), "cannot be exempted"),
        (("glm-5.2",), (INT8_INDEXER[0], "fp8"), "fp8 indexer cache is not supported"),
    ],
)
def test_what_cannot_be_combined_is_refused(model, flags, message):
    with pytest.raises(ValueError, match=message):
        config_of(derived(*model), *flags)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "is_int8"), [(("glm-5.2",), True), (SCALED, False)])
def test_vllm_ascends_keys_are_for_sparse_models(model, is_int8):
    config = config_of(derived(*model), *KEYS)
    assert caches.has_int8_latents(config) == caches.has_int8_indexers(config) == is_int8


@pytest.mark.slow
def test_a_checkpoint_that_marks_some_indexers_means_only_those(tmp_path):
    def chosen():
        config = config_of(model, *INT8_INDEXER)
        return [caches.is_int8_indexer(config, layer) for layer in (FIRST, SECOND)]

    model = shutil.copytree(derived("deepseek-v3.2", "W8A8"), tmp_path / "model")
    assert chosen() == [True, True]
    change_description(model, {f"{SECOND}.indexer.quant_type": "INT8_DYNAMIC"})
    assert chosen() == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("scale", None, "lacks the tensor"),
        ("scale", torch.zeros(1, 1), "is 0.0"),
        ("offset", torch.ones(1, 1), "takes no offset"),
    ],
)
def test_a_wrong_scale_is_named(tmp_path, part, tensor, message):
    model, cache = shutil.copytree(derived(*SCALED), tmp_path / "model"), torch.nn.Module()
    cache.stored_as, cache.load_scale = f"{FIRST}.fa_k", print
    change_tensors(model, {f"{FIRST}.fa_k.{part}": tensor})
    with pytest.raises(ValueError, match=message):
        _load_cache_scales(cache, Checkpoint(model))


@pytest.mark.parametrize("heads", [2, 5, 128])
@pytest.mark.parametrize("width", range(1, 9))
def test_the_window_shows_a_query_its_own_past_however_many_drafts_were_rejected(width, heads):
    limit, starts = 256, np.array([0, 1, 100, 255 - width, 255])
    window = Window(width, heads, len(starts), limit, torch.device("npu"))
    positions = torch.from_numpy(starts[:, None] + np.arange(width))
    drafts = width - 1
    steps = caches.most_int8_steps(drafts, heads) if drafts else 2
    assert steps >= 2, "vLLM's default depth must fit"
    for rejected in range((steps - 1) * drafts + 1):
        window.place(starts + rejected)
        mask = window.mask(positions.to("npu")).cpu()
        for row, end, own in zip(mask, window.values, positions, strict=True):
            seen = torch.arange(limit).lt(end).repeat(len(row), 1)
            seen[:, end - len(row) : end] = ~row
            folded = own.repeat_interleave(len(row) // width)
            assert torch.equal(seen, torch.arange(limit) <= folded[:, None])


def test_zeroing_reaches_caches_of_every_dtype():
    forms = (656, torch.int8), (1, torch.float16), (64, torch.bfloat16), (656, torch.int8)
    sizes = [5 * 16 * width * dtype.itemsize for width, dtype in forms]
    pool = torch.ones(sum(sizes), dtype=torch.int8, device="npu")
    parts = zip(pool.split(sizes), forms, strict=True)
    layers = [part.view(dtype).view(5, 1, 16, width) for part, (width, dtype) in parts]
    BlockZeroer(layers, torch.zeros(5000, dtype=torch.bfloat16, device="npu")).zero([4, 1])
    for part in pool.cpu().split(sizes):
        assert part.view(5, -1).float().mean(1).tolist() == [1, 0, 1, 1, 0]


@pytest.mark.slow
def test_a_dense_model_passes_the_judge_with_the_prolog_and_cached_prefixes():
    wide = "deepseek-v3-wide", "W8A8_DYNAMIC"
    jobs = [(prompt_ids(length, seed=length), 70) for length in (3, 127, 470)]
    with serve(derived(*wide, True), 3, *INT8_LATENT) as server:
        run_trial(server, judge_of(*wide), 3, jobs).check()
        run_trial(server, judge_of(*wide), 3, [(jobs[-1][0], 20)]).check_tokens()
        assert server.metric("prefix_cache_hits_total") >= 256
        check_decoding_stays_in_graphs(server)
        assert "Not in use: none." in server.log
