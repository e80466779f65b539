"""QuaRot's change of the residual stream's basis, as ModelSlim makes it for GLM-5.

A norm commutes with a rotation only if its gain is 1, so each gain moves into the layers that read
the norm. The MTP layer reads the final norm too, and `rot.weight` carries its gain there.
"""

import re

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

_NORM_BY_READER = {
    r"self_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|indexer\.wk|indexer\.weights_proj)": (
        "input_layernorm"
    ),
    r"mlp\.(gate|.*gate_proj|.*up_proj)": "post_attention_layernorm",
    r"shared_head\.head": "shared_head.norm",
    r"lm_head": "model.norm",
}
_WRITERS = "o_proj", "down_proj", "eh_proj"


def random_basis(width: int) -> Tensor:
    noise = torch.randn(width, width, generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(noise).Q.contiguous()


def norm_before(layer: str) -> str | None:
    """The norm of the residual stream that a linear layer reads, if any."""
    for reader, norm in _NORM_BY_READER.items():
        if found := re.search(f"{reader}$", layer):
            return layer[: found.start()] + norm
    return None


def turn_input(layer: str, rows: Tensor, original: Tensors, basis: Tensor) -> Tensor:
    norm = norm_before(layer)
    return rows if norm is None else rows / original[f"{norm}.weight"].float() @ basis


def rotate(original: Tensors, basis: Tensor) -> Tensors:
    folded = {name: tensor.float() for name, tensor in original.items()}
    for name in original:
        layer = name.removesuffix(".weight")
        norms = [norm] if (norm := norm_before(layer)) else []
        if layer.endswith("eh_proj"):
            norms = [layer.replace("eh_proj", norm) for norm in ("enorm", "hnorm")]
        if norms:
            folded[name] = folded[name] * torch.cat([original[f"{n}.weight"] for n in norms])
            folded |= {f"{norm}.weight": torch.ones(len(basis)) for norm in norms}
    turned = {name: t.to(original[name].dtype) for name, t in _turn(folded, basis).items()}
    gain = original["model.norm.weight"]
    return turned | {"rot.weight": (basis.T * gain @ basis).to(gain.dtype)}


def undo(rotated: Tensors, basis: Tensor) -> Tensors:
    """In the original basis `rot.weight` is diagonal, so it is folded back into the final norms."""
    plain = _turn(rotated, basis.T)
    gain = (basis @ plain.pop("rot.weight") @ basis.T).diagonal()
    for name in list(plain):
        if name.endswith("head.weight"):
            plain[name] = plain[name] / gain
            plain[f"{norm_before(name.removesuffix('.weight'))}.weight"] = gain.clone()
    return plain


def _turn(tensors: Tensors, basis: Tensor) -> Tensors:
    turned = {}
    for name, tensor in tensors.items():
        layer = name.removesuffix(".weight")
        if norm_before(layer) or layer.endswith(("embed_tokens", "eh_proj")):
            tensor = (tensor.unflatten(1, (-1, len(basis))) @ basis).flatten(1)
        turned[name] = basis.T @ tensor if layer.endswith(_WRITERS) else tensor
    return turned
