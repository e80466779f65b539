"""Writes and reads the demo parser under the tensor names of HPD-Parsing's checkpoint."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from vllm_ascend_mtp.reference.parser import configuration_internvl_chat, tokens
from vllm_ascend_mtp.reference.parser.model import CONFIG, Parser

# From transformers' names, in this order. Three projections share one name, and are stacked.
_RENAMED = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "head.mlp.": "language_model.mtp.layers.0.mlp.",
    "head.fc.": "language_model.mtp.fc.",
    "head.norm.": "language_model.mtp.norm.",
    "head.pre_": "language_model.mtp.pre_",
    "model.vision_tower.": "vision_model.",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "encoder.layer.": "encoder.layers.",
    **{f"attention.{part}_proj": "attn.qkv" for part in "qkv"},
    "attention.projection_layer": "attn.proj",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
    "model.multi_modal_projector.layer_norm": "mlp1.0",
    "model.multi_modal_projector.linear_1": "mlp1.1",
    "model.multi_modal_projector.linear_2": "mlp1.3",
}
_IN_HEAD_FILE = (".mtp.", ".embed_tokens.", ".lm_head.")


def write_checkpoint(parser: Parser, directory: Path) -> None:
    tensors = {name: torch.cat(parts).bfloat16() for name, parts in _parts(parser).items()}
    head = {name: t for name, t in tensors.items() if any(part in name for part in _IN_HEAD_FILE)}
    for folder, weights, config in (
        (directory, tensors, CONFIG),
        (directory / "P-MTP", head, CONFIG["llm_config"]),
    ):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.safetensors").write_bytes(save(weights, metadata={"format": "pt"}))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    shutil.copy(configuration_internvl_chat.__file__, directory)
    tokens.build_tokenizer().save_pretrained(directory)


def read_checkpoint(directory: Path) -> Parser:
    """In fp32."""
    parser = Parser(json.loads((directory / "config.json").read_text(encoding="utf-8-sig")))
    tensors = load_file(directory / "model.safetensors")
    for name, parts in _parts(parser).items():
        for part, stored in zip(parts, tensors[name].chunk(len(parts)), strict=True):
            part.copy_(stored)
    return parser.eval().requires_grad_(False)


def _parts(parser: Parser) -> dict[str, list[torch.Tensor]]:
    parts = defaultdict(list)
    for name, tensor in parser.state_dict().items():
        for ours, theirs in _RENAMED.items():
            name = name.replace(ours, theirs)
        parts[name].append(tensor)
    return parts
