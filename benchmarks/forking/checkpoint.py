"""HPD-Parsing's published sizes, with the demo's tokenizer and no weights but an empty head."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from vllm_ascend_mtp.reference.parser import configuration_internvl_chat, tokens
from vllm_ascend_mtp.reference.parser.model import CONFIG as DEMO

_HIDDEN, _INTERMEDIATE = 1024, 3072
_LANGUAGE_MODEL = {
    "vocab_size": 151681,
    "hidden_size": _HIDDEN,
    "intermediate_size": _INTERMEDIATE,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_TOWER = {
    "image_size": 448,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}
_HEAD = {
    "fc": (_HIDDEN, 2 * _HIDDEN),
    "pre_fc_norm_hidden": (_HIDDEN,),
    "pre_fc_norm_embedding": (_HIDDEN,),
    "norm": (_HIDDEN,),
    "layers.0.mlp.gate_proj": (_INTERMEDIATE, _HIDDEN),
    "layers.0.mlp.up_proj": (_INTERMEDIATE, _HIDDEN),
    "layers.0.mlp.down_proj": (_HIDDEN, _INTERMEDIATE),
}


def write(folder: Path) -> None:
    config = DEMO | {
        "force_image_size": _TOWER["image_size"],
        "llm_config": DEMO["llm_config"] | _LANGUAGE_MODEL,
        "vision_config": DEMO["vision_config"] | _TOWER,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(configuration_internvl_chat.__file__, folder)
    tokens.build_tokenizer().save_pretrained(folder)
    head = {f"mtp.{name}.weight": torch.zeros(shape).bfloat16() for name, shape in _HEAD.items()}
    save_file(head, folder / "model.safetensors")
