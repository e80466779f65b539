"""Whatever ModelSlim leaves beside a description, the description decides."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, save_file

from tests.harness.command import config_of
from tests.harness.server import mtp
from vllm_ascend_mtp.quantization.checkpoint import Checkpoint
from vllm_ascend_mtp.quantization.description import DESCRIPTION, Description, Type
from vllm_ascend_mtp.quantization.manifest import Need
from vllm_ascend_mtp.quantization.stored import Stored
from vllm_ascend_mtp.quantization.strays import refuse_strays
from vllm_ascend_mtp.reference.quantize import quantize
from vllm_ascend_mtp.tools.preflight.configuration import configure, stage_model

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
MINDIE = {"kv_quant_type": None, "fa_quant_type": None, "group_size": 0}
REMOTE = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
CONFIGS = {
    "--fa_quant": {"quantization_config": {"fa_quant_type": "FAKQuant"}},
    "from FP8": {"quantization_config": FP8},
    "--fa_quant from FP8": {"quantization_config": FP8 | {"fa_quant_type": "FAKQuant"}},
    "--mindie_format": {"quantization_config": MINDIE, "quantize": "w8a8"},
    "--mindie_format, V3": {
        "quantization_config": MINDIE,
        "model_type": "deepseekv2",
        "auto_map": REMOTE,
    },
}
LAYER, NORM = "model.layers.0.self_attn.o_proj", "model.layers.0.input_layernorm"


def described(source, folder, changes):
    """A checkpoint without its weights."""
    folder.mkdir()
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / DESCRIPTION).write_text(json.dumps({f"{LAYER}.weight": "W8A8"}))
    return folder


@pytest.mark.parametrize("flags", [(), ("--quantization", "ascend")], ids=["alone", "flag"])
@pytest.mark.parametrize("writer", CONFIGS)
def test_target_and_draft_are_the_originals(demo_model, tmp_path, writer, flags):
    config = config_of(described(demo_model, tmp_path / "model", CONFIGS[writer]), *mtp(3), *flags)
    original = config_of(demo_model, *mtp(3))
    assert config.quant_config.description.types == {LAYER: Type.W8A8}
    assert config.model_config.model_arch_config == original.model_config.model_arch_config
    draft, its_original = (
        each.speculative_config.draft_model_config for each in (config, original)
    )
    assert draft.model_arch_config == its_original.model_arch_config
    assert draft.hf_config.rope_parameters == its_original.hf_config.rope_parameters


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("writer", ["from FP8", "--mindie_format, V3"])
def test_preflight_reads_it_as_the_server_does(demo_model, tmp_path, writer, weights):
    model, staged = described(demo_model, tmp_path / "model", CONFIGS[writer]), tmp_path / "staged"
    if weights:
        save_file({"eh.eh_proj.weight": torch.ones(1)}, model / "quant_model_weights.safetensors")
    staged.mkdir()
    notes = stage_model(model, staged)
    config, more = configure(staged, list(map(str, mtp(3))))
    assert (config.model_config.quantization, config.model_config.use_mla) == ("ascend", True)
    assert notes + more == []


def test_fp8_without_a_description_is_still_refused(demo_model, tmp_path):
    model = described(demo_model, tmp_path / "model", CONFIGS["from FP8"])
    (model / DESCRIPTION).unlink()
    with pytest.raises(ValueError, match="no FP8 or FP4 arithmetic"):
        config_of(model)


def test_entries_for_a_quantized_cache_change_no_layer():
    attention, plain = "model.layers.0.self_attn", {f"{LAYER}.weight": "W8A8"}
    entries = plain | {
        "fa_quant_type": "FAKQuant",
        "indexer_quant_type": "INT8_DYNAMIC",
        "kv_cache_type": "C8",
        f"{attention}.fa_k.scale": "FAQuant",
        f"{attention}.k_proj.kv_cache_offset": "C8",
        f"{attention}.quant_type": "INT8",
        f"{attention}.indexer.quant_type": "QK_INT8_DYNAMIC",
        f"{attention}.indexer.q_rot": "FLOAT",
    }
    scaled = replace(Description.parse(plain), scaled_caches=frozenset({attention}))
    assert Description.parse(entries) == scaled


@pytest.fixture(scope="module")
def for_mindie(demo_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mindie")
    quantize(demo_model, folder, "W8A8_DYNAMIC", mindie_format=True)
    return folder


def check_strays(original, model):
    checkpoint = Checkpoint(model)
    wanted = Checkpoint(original).own_names
    loaded = {name: Stored(checkpoint, Need(name, ()), Type.FLOAT) for name in wanted}
    refuse_strays(checkpoint, checkpoint.own_names, loaded)


def test_second_copies_of_norms_and_scales_for_attention_are_skipped(demo_model, for_mindie):
    names = {f"{NORM}.module.weight", f"{NORM}.module.bias", "model.layers.0.self_attn.fa_k.scale"}
    assert names <= set(Checkpoint(for_mindie).own_names)
    check_strays(demo_model, for_mindie)


@pytest.mark.parametrize(
    "names",
    [
        [f"{NORM}.module.weight"],
        [f"{NORM}.module.bias"],
        [f"{NORM}.bias", f"{NORM}.module.bias"],
        [f"{LAYER}.module.scale"],
    ],
)
def test_a_copy_that_would_change_the_text_is_refused(demo_model, for_mindie, tmp_path, names):
    model = shutil.copytree(for_mindie, tmp_path / "model")
    (file,) = model.glob("*.safetensors")
    changes = {name: torch.full((256,), 3.0, dtype=torch.bfloat16) for name in names}
    save_file(load(file.read_bytes()) | changes, file)
    with pytest.raises(ValueError, match=f"{names[0]} has no place"):
        check_strays(demo_model, model)
