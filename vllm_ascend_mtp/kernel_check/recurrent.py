"""The operators of recurrent layers: their norm, the write of states, and the delta rule."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.config.recurrent import StateShapes
from vllm_ascend_mtp.kernel_check import plain
from vllm_ascend_mtp.kernel_check.bench import TOKENS, Bench
from vllm_ascend_mtp.recurrent.delta_rule import Inputs, over_prompts, over_rows
from vllm_ascend_mtp.recurrent.store import Store

_EPSILON = 1e-6
# The first prompt crosses a chunk boundary.
_PROMPTS = [70, 3]
# The vendor documents gates down to -1, but checkpoints produce far more negative ones.
_STEEP_GATE = -30.0


def norm(bench: Bench) -> None:
    """Recurrent layers use the fused norm even if the other layers have fallen back."""
    bench.begin("The norm of a recurrent layer")
    heads, *widths = StateShapes.of(bench.config).matrices
    for width in sorted(set(widths)):
        x, gain = bench.random(TOKENS, heads, width), 1 + bench.random(width) / 4
        got = torch_npu.npu_rms_norm(bench.put(x), bench.put(gain), _EPSILON)[0]
        bench.expect(got, F.rms_norm(x, [width], gain, _EPSILON))


def state_write(bench: Bench) -> None:
    bench.begin("The write of recurrent states")
    for shape in StateShapes.of(bench.config):
        wanted, written, slots = bench.random(3, *shape), bench.random(2, *shape), [2, 0]
        store = Store(bench.put(wanted))
        store.write(store.places(_indices(bench, slots)), bench.put(written))
        wanted[slots] = written
        bench.expect(store.array, wanted)


def rows(bench: Bench) -> None:
    """Two requests with all their drafts. Each starts from the slot of its last token."""
    bench.begin("The delta rule of a decode step")
    width = 1 + bench.config.num_speculative_tokens
    inputs, states = _inputs(bench, 2 * width), _states(bench, 2 * width + 1)
    slots, store = list(range(2 * width, 0, -1)), Store(bench.put(states))
    part = _sequences(bench, [width, width], targets=slots)
    got = over_rows(_on_device(bench, inputs), store, part, 0)
    outs = []
    for row in slice(width), slice(width, None):
        steps = _steps(states[slots[row][-1]], inputs, row)
        for slot, (out, after) in zip(slots[row], steps, strict=True):
            states[slot] = after
            outs.append(out)
    _expect(bench, got, outs, store, states)


def prompts(bench: Bench) -> None:
    bench.begin("The delta rule of a prompt")
    inputs, states = _inputs(bench, sum(_PROMPTS)), _states(bench, 3)
    inputs.g[10:16] = _STEEP_GATE
    sources, targets, store = [1, 2], [0, 2], Store(bench.put(states))
    part = _sequences(bench, _PROMPTS, sources=sources, targets=targets)
    got = over_prompts(_on_device(bench, inputs), store, part, 0)
    outs, spans = [], (slice(_PROMPTS[0]), slice(_PROMPTS[0], None))
    for span, source, target in zip(spans, sources, targets, strict=True):
        for out, after in _steps(states[source], inputs, span):
            states[target] = after
            outs.append(out)
    _expect(bench, got, outs, store, states)


CHECKS = norm, state_write, rows, prompts


def _inputs(bench: Bench, tokens: int) -> Inputs:
    heads, value_width, key_width = StateShapes.of(bench.config).matrices
    key_heads = bench.text.linear_num_key_heads // bench.parallel.tensor_parallel_size
    query, key = bench.random(2, tokens, key_heads, key_width)
    # After a steep gate, an output is proportional to its query's product with its own key. If that
    # were near zero, rounding alone would cause a large relative error.
    query, key = F.normalize(torch.stack([query + key / 2, key]), dim=-1).to(bench.dtype).float()
    beta, decay = bench.random(2, tokens, heads).sigmoid().to(bench.dtype).float()
    return Inputs(query, key, bench.random(tokens, heads, value_width), beta, -decay / 8)


def _states(bench: Bench, slots: int) -> Tensor:
    """Random states of about the size of one token's update, so that both affect the result."""
    return bench.random(slots, *StateShapes.of(bench.config).matrices) / 8


def _on_device(bench: Bench, inputs: Inputs) -> Inputs:
    return Inputs(*map(bench.put, inputs))._replace(g=inputs.g.to(bench.device))


def _indices(bench: Bench, values: list[int]) -> Tensor:
    return bench.put(torch.tensor(values, dtype=torch.int32))


def _sequences(bench: Bench, lengths: list[int], **slots: list[int]) -> Any:
    """A stand-in for `Sequences`, with the fields that the delta rule reads, for one layer."""
    by_layer = {name: _indices(bench, values)[None] for name, values in slots.items()}
    return SimpleNamespace(lengths=_indices(bench, lengths), **by_layer)


def _steps(state: Tensor, inputs: Inputs, tokens: slice) -> Any:
    query, key, value, beta, gate = (part[tokens] for part in inputs)
    return plain.delta_rule(state, query, key, value, gate, beta)


def _expect(bench: Bench, got: Tensor, outs: list[Tensor], store: Store, states: Tensor) -> None:
    bench.expect(got.flatten(1), torch.stack(outs).flatten(1))
    bench.expect(store.array.flatten(2), states.flatten(2))
