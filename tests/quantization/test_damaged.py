"""A ModelSlim checkpoint that cannot be served is refused, by the name of what is wrong."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load, save_file

from tests.demo_checkpoint import derived
from tests.harness.command import config_of
from tests.harness.layouts import serve
from tests.harness.server import ServerDied
from vllm_ascend_mtp.quantization.checkpoint import Checkpoint
from vllm_ascend_mtp.quantization.description import DESCRIPTION, Description, Form, Type
from vllm_ascend_mtp.quantization.manifest import Need
from vllm_ascend_mtp.quantization.stored import Stored

pytestmark = pytest.mark.slow

STATIC, DYNAMIC = "model.layers.0.self_attn.o_proj", "model.layers.2.mlp.experts.7.up_proj"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(derived("deepseek-v3", "W8A8"), tmp_path / "model")


def change_tensors(model, changes):
    file = model / "quant_model_weights.safetensors"
    tensors = load(file.read_bytes()) | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, file)


def change_description(model, changes):
    file = model / DESCRIPTION
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{STATIC}.deq_scale", None, "lacks the tensor"),
        (f"{STATIC}.quant_bias", torch.zeros(3, dtype=torch.int32), r"has the shape \[3\]"),
        (f"{STATIC}.weight", torch.zeros(256, 512), "holds F32, but W8A8 must hold I8"),
        (f"{STATIC}.input_scale", torch.zeros(1), "is 0.0"),
        (f"{DYNAMIC}.weight_offset", torch.ones(128, 1), "Quantize the weights symmetrically"),
    ],
)
def test_a_wrong_tensor_is_named(model, name, tensor, message):
    layer = name.rpartition(".")[0]
    form, type_ = (Form.STATIC, Type.W8A8) if layer == STATIC else (Form.DYNAMIC, Type.W8A8_DYNAMIC)
    weight = Checkpoint(model).read(f"{layer}.weight").clone()
    need = Need(f"{layer}.weight", tuple(weight.shape), form, fused_with=layer)

    def load_layer():
        stored = Stored(Checkpoint(model), need, type_)
        stored.check()
        return stored.convert(weight)

    assert need.name in load_layer()
    change_tensors(model, {name: tensor})
    with pytest.raises(ValueError, match=message) as refusal:
        load_layer()
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{DYNAMIC}.weight": None}, f"lacks the tensor {DYNAMIC}.weight"),
        ({f"{STATIC}.div.mul_scale": torch.ones(4)}, f"{STATIC}.div.mul_scale has no place"),
    ],
    ids=["an expert of the MTP layer", "a step that would be skipped"],
)
def test_the_server_does_not_start_with_a_tensor_too_few_or_too_many(model, changes, message):
    change_tensors(model, changes)
    with pytest.raises(ServerDied, match=message), serve(model, 3):
        pass


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{STATIC}.weight": "W4A4_FLATQUANT"}, f"{STATIC}.weight has the type 'W4A4_FLATQUANT'"),
        ({f"{DYNAMIC}.weight_scale_second": "W4A8_DYNAMIC"}, "a scale per group"),
        ({"is_rot_used": "yes"}, "Make it true or false"),
    ],
)
def test_a_wrong_description_is_named(model, changes, message):
    change_description(model, changes)
    with pytest.raises(ValueError, match=message):
        config_of(model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_description_reads_the_same_however_it_was_saved(model, encoding, newline):
    clean, entries = (
        Description.find(str(model), None),
        json.loads((model / DESCRIPTION).read_text()),
    )
    text = json.dumps(entries | {"metadata": {}, "kv_cache_type": None}, indent=4, sort_keys=True)
    (model / DESCRIPTION).write_text(text, encoding=encoding, newline=newline)
    assert Description.find(str(model), None) == clean


def test_the_flag_without_a_description_is_refused(demo_model):
    with pytest.raises(ValueError, match="not a ModelSlim checkpoint"):
        config_of(demo_model, "--quantization", "ascend")


@pytest.mark.parametrize("text", ["[]", "{}", '{"weight_map": []}', '{"weight_map": {"a": 1}}'])
def test_an_index_of_another_shape_is_named(tmp_path, text):
    (tmp_path / "quant_model_weights.safetensors.index.json").write_text(text)
    with pytest.raises(ValueError, match="is not an index of weights"):
        Checkpoint(tmp_path)
