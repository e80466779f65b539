"""Writes a demo model in ModelSlim's AscendV1 format, and reads such files back as floats."""

import json
import random
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from vllm_ascend_mtp.reference import rotation
from vllm_ascend_mtp.reference.hybrid.drafter import PREFIX
from vllm_ascend_mtp.reference.hybrid.experts import unstacked
from vllm_ascend_mtp.reference.judge import Judge
from vllm_ascend_mtp.reference.language import prompt_ids, random_request

DESCRIPTION = "quant_model_description.json"
_ROTATION_FILE = "optional/quarot.safetensors"
# The types of attention, of routed experts and of the other MLPs, as in ModelSlim's own recipes.
KINDS = {
    "W8A8": ("W8A8", "W8A8_DYNAMIC", "W8A8_DYNAMIC"),
    "W8A8_DYNAMIC": ("W8A8_DYNAMIC", "W8A8_DYNAMIC", "W8A8_DYNAMIC"),
    "W8A8_MIX": ("W8A8_MIX", "W8A8_DYNAMIC", "W8A8_DYNAMIC"),
    "W4A8_DYNAMIC": ("W8A8_DYNAMIC", "W4A8_DYNAMIC", "W8A8_DYNAMIC"),
}
_LEFT_FLOAT = "kv_b_proj", "wk", "weights_proj", "gate", "linear_fc2"
# Of a recurrent layer, those recipes quantize only the projections to q, k, v and z.
_ATTENTION = r"\.self_attn\.|\.in_proj_(qkv|z)"
_PLACES = _ATTENTION, r"\.experts\.", r"\.mlp\.|\.visual\.blocks\."
_STATIC = "W8A8", "W8A8_MIX"
_FOR_MINDIE = re.compile(r"layernorm\.(bias|module\.)|\.fa_[qkv]\.")

Tensors = dict[str, Tensor]


@torch.no_grad()
def quantize(
    source: Path,
    target: Path,
    kind: str = "W8A8",
    *,
    mtp: Literal["quantized", "float", "undescribed"] = "quantized",
    types: Mapping[str, str] | None = None,
    rotate: bool = False,
    shards: int = 1,
    mindie_format: bool = False,
    cache_scales: bool = False,
) -> None:
    """`types` overrides `kind` for the layers that match its patterns, like `*.0.*.o_proj`.

    `rotate` rotates the residual stream, as QuaRot does. `mindie_format` names files, norms and
    the model's type as ModelSlim does under `--mindie_format --fa_quant`. `cache_scales` adds
    the scales of an int8 latent cache to the target's layers.
    """
    if kind not in KINDS:
        raise ValueError(f"The kind {kind!r} is not one of {', '.join(KINDS)}.")
    # ModelSlim stores experts one by one, however the original has them.
    config, original = json.loads((source / "config.json").read_bytes()), unstacked(_read(source))
    hybrid = any(name.startswith(PREFIX) for name in original)
    if hybrid and (rotate or mindie_format or cache_scales):
        raise ValueError("rotate, mindie_format and cache_scales need a DeepSeek or GLM model.")
    drafter = PREFIX if hybrid else f"model.layers.{config['num_hidden_layers']}."
    chosen = {
        layer: _type_of(layer, kind, types or {})
        for layer in _matrices(original)
        if mtp == "quantized" or not layer.startswith(drafter)
    }
    static = [layer for layer, type_ in chosen.items() if type_ in _STATIC]
    inputs = _calibrate(source, original, static, drafter)
    header: dict[str, Any] = {"version": "1.0.0", "model_quant_type": kind, "group_size": 0}
    _copy_all_but_weights(source, target)

    tensors = dict(original)
    if rotate:
        basis = rotation.random_basis(config["hidden_size"])
        tensors = rotation.rotate(original, basis)
        inputs = {
            layer: rotation.turn_input(layer, x, original, basis) for layer, x in inputs.items()
        }
        (target / _ROTATION_FILE).parent.mkdir(exist_ok=True)
        save_file({"global_rotation": basis}, target / _ROTATION_FILE)
        header["is_rot_used"] = True
        header["optional"] = {"quarot": {"rotation_map": {"global_rotation": _ROTATION_FILE}}}

    hidden = (drafter, "rot.") if mtp == "undescribed" else ("rot.",)
    description = {name: "FLOAT" for name in tensors if not name.startswith(hidden)}
    for layer, type_ in chosen.items():
        if type_ == "FLOAT":
            continue
        parts = _quantize_layer(layer, type_, tensors, inputs.get(layer))
        if "deq_scale" in parts and original[f"{layer}.weight"].dtype != torch.bfloat16:
            parts["deq_scale"] = parts["deq_scale"].view(torch.int32).long()
        tensors |= {f"{layer}.{part}": tensor for part, tensor in parts.items()}
        description |= {f"{layer}.{part}": type_ for part in parts if part != "bias"}

    if mindie_format:
        _add_for_mindie(target, config, tensors, description, kind)
    if cache_scales:
        header["fa_quant_type"] = "FAKQuant"
        readers = [n for n in _matrices(original) if n.endswith("kv_b_proj") and drafter not in n]
        for layer, latents in _calibrate(source, original, readers, drafter).items():
            scale = latents.abs().max().view(1, 1) / 127
            for part, tensor in ("scale", scale), ("offset", torch.zeros(1, 1, dtype=torch.int8)):
                name = layer.replace("kv_b_proj", f"fa_k.{part}")
                tensors[name], description[name] = tensor, "FAQuant"
    suffix = f"_{kind.lower()}" if mindie_format else ""
    _write_weights(tensors, target, f"quant_model_weight{suffix or 's'}", shards)
    text = json.dumps(description | header, indent=2)
    (target / DESCRIPTION.replace(".json", f"{suffix}.json")).write_text(text + "\n")


def dequantize(source: Path, target: Path) -> None:
    """An fp32 checkpoint with the values that the quantized one stands for."""
    (path,) = source.glob("quant_model_description*.json")
    description, tensors = json.loads(path.read_bytes()), _read(source)
    tensors = {name: each for name, each in tensors.items() if not _FOR_MINDIE.search(name)}
    for layer in _matrices(tensors):
        type_ = description.get(f"{layer}.weight", "FLOAT")
        if type_ == "FLOAT":
            continue
        names = [name for name in tensors if name.startswith(f"{layer}.")]
        parts = {name.rpartition(".")[2]: tensors.pop(name) for name in names}
        tensors |= {f"{layer}.{n}": t for n, t in _dequantize_layer(type_, parts).items()}
    tensors = {name: tensor.float() for name, tensor in tensors.items()}
    if description.get("is_rot_used"):
        tensors = rotation.undo(tensors, load_file(source / _ROTATION_FILE)["global_rotation"])
    _copy_all_but_weights(source, target)
    _write_weights(tensors, target, "model", shards=1)
    config = json.loads((source / "config.json").read_bytes())
    if config.pop("quantization_config", None):
        config["model_type"] = config["model_type"].replace("deepseekv2", "deepseek_v3")
        (target / "config.json").write_text(json.dumps(config, indent=4))


def _add_for_mindie(
    target: Path, config: dict[str, Any], tensors: Tensors, description: dict[str, str], kind: str
) -> None:
    """Smoothing wraps a norm and gives it a bias, here zero. Attention gets scales for int8."""
    added = {}
    for name, gain in tensors.items():
        if name.endswith("layernorm.weight"):
            norm = name.removesuffix(".weight")
            added[f"{norm}.bias"] = torch.zeros_like(gain), "FLOAT"
            added[f"{norm}.module.bias"] = torch.zeros_like(gain), kind
            added[f"{norm}.module.weight"] = gain.clone(), kind
        elif name.endswith("o_proj.weight"):
            for part in (f"fa_{of}.{part}" for of in "qkv" for part in ("scale", "offset")):
                added[name.replace("o_proj.weight", part)] = torch.ones(1, 1), "FAQuant"
    for name, (tensor, type_) in added.items():
        tensors[name], description[name] = tensor, type_
    block = {"kv_quant_type": None, "fa_quant_type": "FAKQuant", "group_size": 0}
    config = config | {"quantize": kind.lower(), "quantization_config": block}
    if config["model_type"] == "deepseek_v3":
        config["model_type"] = "deepseekv2"
    (target / "config.json").write_text(json.dumps(config, indent=4))


def _type_of(layer: str, kind: str, overrides: Mapping[str, str]) -> str:
    matches = [type_ for pattern, type_ in overrides.items() if fnmatchcase(layer, pattern)]
    if matches:
        return matches[-1]
    if not layer.endswith(_LEFT_FLOAT):
        for place, type_ in zip(_PLACES, KINDS[kind], strict=True):
            if re.search(place, layer):
                return type_
    return "FLOAT"


def _quantize_layer(layer: str, type_: str, tensors: Tensors, inputs: Tensor | None) -> Tensors:
    weight, bias = tensors[f"{layer}.weight"].float(), tensors.get(f"{layer}.bias")
    levels, scale = _round_rows(weight, 7 if type_ == "W4A8_DYNAMIC" else 127)
    parts = {"weight": levels.to(torch.int8)}
    if bias is not None:
        parts["bias"] = bias.float()
    if type_ != "W8A8":
        parts |= {"weight_scale": scale, "weight_offset": torch.zeros_like(scale)}
    if type_ == "W4A8_DYNAMIC":
        # Odd output channels take the high half of a byte. `scale_bias` is split for 16 TP ranks.
        parts["weight"] = (levels[1::2] * 16 + levels[::2] % 16).to(torch.int8)
        ranks = 16 if layer.endswith(("down_proj", "o_proj")) else 1
        parts["scale_bias"] = 8 * (levels * scale).unflatten(1, (ranks, -1)).sum(-1)
    if inputs is not None:
        low, high = inputs.min().clamp(max=0)[None], inputs.max().clamp(min=0)[None]
        step = (high - low) / 255
        offset, joint = (-low / step).round() - 128, step * scale[:, 0]
        quant_bias = parts.get("bias", 0) / joint - levels.sum(1) * offset
        parts |= {"input_scale": step, "input_offset": offset, "deq_scale": joint}
        parts["quant_bias"] = quant_bias.round().int()
    return parts


def _round_rows(weight: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Symmetric levels and a scale for each row. For int4, clipping outliers lowers the error."""
    peak = weight.abs().amax(1, keepdim=True)
    # A static layer's bias is stored in units of its row's scale, so that must not be tiny.
    peak = peak.where(peak > 0, peak.max().clamp(min=1e-6))
    scales = peak / top * torch.linspace(1, 0.5, 11 if top < 127 else 1)[:, None, None]
    levels = (weight / scales).round().clamp(-top - 1, top)
    best = (levels * scales - weight).square().sum(-1).argmin(0), torch.arange(len(weight))
    return levels[best], scales[best]


def _dequantize_layer(type_: str, parts: Tensors) -> Tensors:
    levels = parts["weight"].float()
    if type_ == "W4A8_DYNAMIC":
        even, odd = (levels + 8) % 16 - 8, (levels / 16).floor()
        levels = torch.stack([even, odd], dim=1).flatten(0, 1)
    if type_ == "W8A8":
        joint = parts["deq_scale"]
        joint = joint.int().view(torch.float32) if joint.dtype == torch.int64 else joint
        weight = levels * (joint / parts["input_scale"])[:, None]
    else:
        weight = (levels - parts["weight_offset"]) * parts["weight_scale"]
    return {"weight": weight} | ({"bias": parts["bias"]} if "bias" in parts else {})


def _calibrate(source: Path, tensors: Tensors, layers: list[str], drafter: str) -> Tensors:
    """Record the inputs of each of `layers` while the float model runs on a story and a chat."""
    if not layers:
        return {}
    judge, drafts = Judge(source), 2 * any(layer.startswith(drafter) for layer in layers)
    modules = dict(judge.target.named_modules())
    if drafts:
        modules |= dict(judge.drafter.named_modules(prefix=drafter.rstrip(".")))
    seen: dict[str, list[Tensor]] = defaultdict(list)
    for name, module in modules.items():
        if isinstance(module, nn.Linear) or name.endswith("layernorm"):

            def note(
                module: nn.Module, given: tuple[Tensor], out: Tensor, name: str = name
            ) -> None:
                seen[name].append(
                    (given[0] if isinstance(module, nn.Linear) else out).flatten(0, -2)
                )

            module.register_forward_hook(note)
    chat = random_request(40, random.Random(0))[0] + prompt_ids(60, seed=1)[1:]
    for text in (prompt_ids(500, seed=0), chat):
        judge.drafts(text[:1], text[1:], drafts) if drafts else judge.logprobs(text)

    def rows(layer: str) -> Tensor:
        if layer.endswith("down_proj"):
            gate, up = (layer.replace("down_proj", part) for part in ("gate_proj", "up_proj"))
            gated, lifted = (rows(n) @ tensors[f"{n}.weight"].float().T for n in (gate, up))
            return functional.silu(gated) * lifted
        # Layers that read one norm get one range, which lets an engine fuse them.
        module = rotation.norm_before(layer) or layer
        return torch.cat(seen[module.replace("model.language_model.", "model.")])

    return {layer: rows(layer) for layer in layers}


def _matrices(tensors: Tensors) -> list[str]:
    names = [name for name, tensor in tensors.items() if tensor.dim() == 2]
    return [name.removesuffix(".weight") for name in names if name.endswith(".weight")]


def _read(directory: Path) -> Tensors:
    files = sorted(directory.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def _copy_all_but_weights(source: Path, target: Path) -> None:
    weights = shutil.ignore_patterns("*.safetensors*", "quant_model_*", "optional")
    shutil.copytree(source, target, ignore=weights, dirs_exist_ok=True)


def _write_weights(tensors: Tensors, directory: Path, stem: str, shards: int) -> None:
    """A layer's tensors are spread over the shards, as they may be in a real checkpoint."""
    files = [f"{stem}-{n + 1:05}-of-{shards:05}" for n in range(shards)] if shards > 1 else [stem]
    places = {name: f"{files[n % shards]}.safetensors" for n, name in enumerate(sorted(tensors))}
    if "rot.weight" in places:
        places["rot.weight"] = "rot.safetensors"
    for file in set(places.values()):
        held = {name: tensors[name].contiguous() for name in places if places[name] == file}
        save_file(held, directory / file, metadata={"format": "pt"})
    if shards > 1:
        size = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (directory / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
