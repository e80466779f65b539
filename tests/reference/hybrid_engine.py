"""A stand-in engine made of `transformers`' hybrid model and its cache, to plant faults in."""

import copy
import json

import torch
from safetensors.torch import load_file
from transformers import DynamicCache

from vllm_ascend_mtp.reference.quantize import DESCRIPTION

RECURRENT_LAYERS = 0, 1


class Engine:
    """Decodes prompts of one length together, greedily."""

    def __init__(self, model, prompts):
        self.model, self.prompts, self.outputs = model, prompts, []
        self.cache, self.unread = DynamicCache(config=model.config), torch.tensor(prompts)
        self.step()

    @torch.no_grad()
    def step(self):
        self.unread = self.model(self.unread, cache=self.cache, logits_to_keep=1).logits.argmax(-1)
        self.outputs.append(self.unread)
        return self

    def run(self, steps):
        for _ in range(steps):
            self.step()
        return self

    def copy(self):
        other = copy.copy(self)
        other.cache, other.outputs = copy.deepcopy(self.cache), list(self.outputs)
        return other

    def held(self, kind, layer):
        """The tensor itself, with a row for each request. `kind` is `recurrent` or `conv`."""
        return getattr(self.cache.layers[layer], f"{kind}_states")[0]

    @property
    def samples(self):
        return list(zip(self.prompts, torch.cat(self.outputs, dim=1).tolist(), strict=True))


def round_inputs_to_int8(model, quantized):
    """Does to each layer's input what an int8 engine does. Routed experts are left out."""
    description = json.loads((quantized / DESCRIPTION).read_text())
    tensors = load_file(quantized / "quant_model_weights.safetensors")
    modules = dict(model.named_modules())
    for name, type_ in description.items():
        layer = name.removesuffix(".weight")
        module = modules.get(layer.replace("language_model.", ""))
        if module is not None and type_ != "FLOAT":
            stored = tensors.get(f"{layer}.input_scale"), tensors.get(f"{layer}.input_offset", 0)
            module.register_forward_pre_hook(lambda _, x, stored=stored: _rounded(*x, *stored))


def _rounded(x, step, offset):
    if step is None:
        step = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (((x / step + offset).round().clamp(-128, 127) - offset) * step).to(x.dtype)
