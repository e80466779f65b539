"""Lists the tensors that a model needs, by their checkpoint names and unsharded shapes."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_ascend_mtp.quantization.description import Description, Form
from vllm_ascend_mtp.quantization.experts import projections


@dataclass(frozen=True)
class Need:
    name: str
    shape: tuple[int, ...]
    form: Form = Form.FLOAT
    has_bias: bool = False
    fused_with: str | None = None
    """The first part of the fused layer that this one belongs to. All parts share one input."""

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")


def needs_of(
    model: torch.nn.Module, description: Description, rename: Callable[[str], str], held: Container
) -> Iterator[Need]:
    """`rename` gives a parameter's name in the checkpoint, whose tensors are `held`."""
    seen = set()
    for path, parameter in model.named_parameters():
        owner, _, _ = path.rpartition(".")
        module: Any = model.get_submodule(owner)
        name = rename(path)
        if name.endswith(".conv1d.weight"):
            yield Need(name, (module.output_size, *parameter.shape[1:]))
        elif name.endswith((".A_log", ".dt_bias")):
            yield Need(name, (module.num_v_heads,))
        elif isinstance(module, LinearBase) and not name.endswith("e_score_correction_bias"):
            if module not in seen:
                yield from _linear_needs(name.rpartition(".")[0], module, description)
            seen.add(module)
        elif isinstance(module, RoutedExperts):
            if module not in seen:
                yield from _expert_needs(module, rename, held)
            seen.add(module)
        elif isinstance(module, VocabParallelEmbedding):
            yield Need(name, (module.org_vocab_size, *parameter.shape[1:]))
        else:
            yield Need(name, tuple(parameter.shape))


def _linear_needs(name: str, layer: Any, description: Description) -> Iterator[Need]:
    widths = getattr(layer, "output_sizes", [layer.output_size])
    # `output_sizes` counts a replicated KV head once per rank.
    if isinstance(layer, QKVParallelLinear):
        keys = layer.total_num_kv_heads
        widths = [widths[0], keys * layer.head_size, keys * layer.v_head_size]
    parts = description.parts_of(name) if len(widths) > 1 else [name]
    # The checkpoint stores a recurrent layer's Q, K and V as one tensor.
    if len(widths) > len(parts) > 1:
        widths = [sum(widths[:-1]), widths[-1]]
    form = getattr(layer.quant_method, "form", Form.FLOAT)
    for part, width in zip(parts, widths if len(parts) > 1 else [sum(widths)], strict=True):
        shape = width, layer.input_size
        yield Need(f"{part}.weight", shape, form, layer.bias is not None, parts[0])


def _expert_needs(
    layer: RoutedExperts, rename: Callable[[str], str], held: Container
) -> Iterator[Need]:
    shape = layer.moe_config.intermediate_size, layer.moe_config.hidden_dim
    shapes, forms = {"w13": shape, "w2": shape[::-1]}, getattr(layer.quant_method, "forms", {})
    # The experts are still stacked, as in the original Qwen3.5.
    if f"{(stack := rename(layer.layer_name))}.gate_up_proj" in held:
        experts = layer.moe_config.num_logical_experts
        yield Need(f"{stack}.gate_up_proj", (experts, 2 * shape[0], shape[1]))
        yield Need(f"{stack}.down_proj", (experts, *shapes["w2"]))
        return
    for matrix, names in projections(layer).items():
        for name in names:
            yield Need(f"{rename(name)}.weight", shapes[matrix], forms.get(matrix, Form.FLOAT))
