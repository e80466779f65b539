"""Checks of an MoE layer: top-k routing, the exchange of tokens, and the experts' matmuls."""

from __future__ import annotations

import copy
import math
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

from vllm_ascend_mtp.balance.slots import PlacedExperts
from vllm_ascend_mtp.config.forms import Form
from vllm_ascend_mtp.config.model_traits import (
    expert_slots,
    ranks_of_a_stage,
    splits_tokens_for_experts,
)
from vllm_ascend_mtp.kernel_check import plain
from vllm_ascend_mtp.kernel_check.bench import TOKENS, Bench
from vllm_ascend_mtp.layers.activation import AscendSiluAndMul
from vllm_ascend_mtp.moe.all_to_all import to_the_end
from vllm_ascend_mtp.moe.experts import Experts, can_fuse_swiglu, matrices
from vllm_ascend_mtp.moe.layer import AscendMoERunner
from vllm_ascend_mtp.moe.routing import route
from vllm_ascend_mtp.moe.shared_expert import is_fusable, run_fused

_BITS = {"float": 16, "dynamic": 8, "int4": 4}
_PREFILL_TOKENS = 1024
"""Enough tokens to make the routing operators use their multi-core sort."""


def local(bench: Bench) -> None:
    runner = bench.moe
    _choice(bench, runner.routed_experts)
    for bits in _expert_bits(bench):
        _products(bench, runner.moe_config, *bits)
        bench.begin("The routing of tokens to experts")
        int8, here = bits[0] < 16, slice(*runner._gather.local)
        _route(bench, runner, runner._run_local_experts, int8, here)
        if runner._gathers_leanly and bench.begin("The routing of gathered rows", Form.LEAN_GATHER):
            _route(bench, runner, partial(_gather_alone, runner), int8, here, _PREFILL_TOKENS)


def _gather_alone(runner: Any, tokens: Tensor, logits: Tensor) -> Tensor:
    alone = copy.copy(runner._gather)
    alone.groups, alone.run_tokens = [], len(tokens)
    routed = *runner._route(tokens, logits), tokens
    return alone.run_routed(runner._experts, *routed, counted=runner._most_uncounted < math.inf)


def all_to_all(bench: Bench, int8: bool) -> None:
    runner = bench.moe

    def run(tokens: Tensor, logits: Tensor) -> Tensor:
        choices = runner._route(tokens, logits)
        return to_the_end(runner._all_to_all.run(runner._experts, len(tokens), tokens, *choices))

    sends = runner._most_gathered < math.inf and int8 in _takes_int8(bench)
    if sends and bench.begin("The all-to-all between experts", Form.ALL_TO_ALL):
        _route(bench, runner, run, int8, slice(None), _PREFILL_TOKENS)


def dispatch(bench: Bench, int8: bool, adds: bool) -> None:
    """With `adds`, combine is given a shared expert's rows."""
    runner = bench.moe
    if int8 not in _takes_int8(bench):
        return
    if adds:
        fits = runner._combine_adds and bench.shared_width
        runs = fits and bench.begin("Combine with a shared expert", Form.SHARED_IN_COMBINE)
    else:
        runs = bench.begin("Expert dispatch", Form.DISPATCH, runner._most_dispatched > 0)
    if runs:
        tokens, everyone = min(runner._most_dispatched, TOKENS), slice(None)
        _route(bench, runner, runner._dispatch_and_combine, int8, everyone, tokens, adds)


def shared(bench: Bench) -> None:
    width = bench.shared_width
    names = "mlp.shared_experts.gate_up_proj", "mlp.shared_experts.down_proj"
    for prefix in bench.layers_unlike_in(*names) if width else ():
        mlp: Any = torch.nn.ModuleDict({"act_fn": AscendSiluAndMul()})
        mlp["gate_up_proj"], up = bench.linear(prefix + names[0], bench.hidden, width, width)
        mlp["down_proj"], down = bench.linear(prefix + names[1], width, bench.hidden)
        mlp.down_proj.input_size_per_partition = width
        if is_fusable(mlp) and bench.begin("The shared expert", Form.SWIGLU_TO_INT8):
            x = bench.random(TOKENS, bench.hidden)
            between = plain.swiglu(up(x))
            bench.expect(run_fused(mlp, bench.put(x)), down(between), x, between)


def narrow_layer(bench: Bench) -> Any:
    """An MoE layer with the model's routing and parallel layout, but very narrow weights."""
    text, experts = bench.text, bench.model.get_num_experts()
    biased = getattr(text, "topk_method", None) == "noaux_tc" or "glm4_moe" in text.model_type
    bias = (bench.random(experts) / 10).to(bench.device)
    with bench.device:
        return FusedMoEFactory(
            experts,
            bench.model.get_num_experts_per_tok(),
            bench.hidden,
            ranks_of_a_stage(bench.config),
            params_dtype=bench.dtype,
            renormalize=getattr(text, "norm_topk_prob", True),
            use_grouped_topk=True,
            num_expert_group=getattr(text, "n_group", None) or 1,
            topk_group=getattr(text, "topk_group", None) or 1,
            scoring_func=getattr(text, "scoring_func", "sigmoid" if biased else "softmax"),
            e_score_correction_bias=bias if biased else None,
            routed_scaling_factor=getattr(text, "routed_scaling_factor", 1.0),
            is_sequence_parallel=splits_tokens_for_experts(bench.config),
            enable_eplb=bench.config.parallel_config.enable_eplb,
            num_redundant_experts=expert_slots(bench.config) - experts,
            runner_cls=AscendMoERunner,
            routed_experts_cls=PlacedExperts,
            prefix="layers.0.experts",
        )


def _expert_bits(bench: Bench) -> list[tuple[int, ...]]:
    """The bit widths of the up and down projections, for each format of the experts."""
    if (quantization := bench.config.quant_config) is None:
        return [(16, 16)]
    stored, names = quantization.description, ("mlp.experts.0.up_proj", "mlp.experts.0.down_proj")
    found = {
        tuple(_BITS[stored.experts_form([prefix + name])] for name in names)
        for prefix in bench.layers_unlike_in(*names)
        if prefix + names[0] in stored.types
    }
    return sorted(found) or [(16, 16)]


def _takes_int8(bench: Bench) -> set[bool]:
    return {bits < 16 for bits, _ in _expert_bits(bench)}


def _by_expert(choice: tuple[Tensor, Tensor], experts: int) -> Tensor:
    weights, ids = choice
    return torch.zeros(len(ids), experts).scatter(1, ids.cpu().long(), weights.cpu())


def _choice(bench: Bench, layer: Any) -> None:
    bench.begin("The choice of experts")
    count, bias = layer.moe_config.num_logical_experts, layer.e_score_correction_bias
    rule = [layer.top_k, layer.renormalize, layer.num_expert_group, layer.topk_group]
    rule += [layer.scoring_func, layer.routed_scaling_factor, None if bias is None else bias.cpu()]
    logits, nudge = torch.randn(2, 4 * TOKENS, count, generator=bench.generator)
    wanted, below, above = (
        _by_expert(grouped_topk(logits, logits + step * nudge, *rule), count)
        for step in (0, -0.01, 0.01)
    )
    clear = ((below > 0) == (above > 0)).all(-1)  # Rounding may settle a near tie either way.
    bench.expect(_by_expert(route(layer, logits.to(bench.device)), count)[clear], wanted[clear])


def _products(bench: Bench, moe: Any, up_bits: int, down_bits: int) -> None:
    """Check a few full-width experts, with one that gets no rows, and trailing padding rows."""
    counts = torch.tensor([3, 0, 4][: moe.num_local_experts])
    width, nz_mode = bench.expert_width // moe.tp_size, bench.settings.weight_nz_mode
    owners = torch.repeat_interleave(counts).tolist()
    on_device = counts.to(bench.device)

    def stack(inputs: int, outputs: int, bits: int) -> tuple[Any, Any, Tensor, tuple[Any, ...]]:
        tiled = bits < 16 or nz_mode > 1
        bench.begin("The grouped matmul", Form.NZ_WEIGHTS if tiled else None)
        each = [plain.Matrix(inputs, outputs, bench.generator, min(bits, 8)) for _ in counts]
        scale: Any = torch.stack([matrix.scale for matrix in each]).to(bench.device)
        weight = torch.stack([bench.put(m.floats() if bits == 16 else m.levels()) for m in each])
        if bits == 4:
            weight = bench.put((weight.cpu()[:, 1::2] << 4) | (weight.cpu()[:, ::2] & 15))
        scale = None if bits == 16 else Parameter(scale, requires_grad=False)
        product = matrices(Parameter(weight, requires_grad=False), scale, bench.dtype, nz_mode)

        def apply(x: Tensor) -> Tensor:
            return torch.stack([each[owner](row) for owner, row in zip(owners, x, strict=False)])

        levels = torch.randint(-127, 128, (TOKENS, inputs), generator=bench.generator)
        steps = 2.0 ** -(6 + torch.arange(TOKENS) % 2)
        x = levels * steps[:, None]
        rows = bench.put(x if bits == 16 else levels.to(torch.int8)), steps.to(bench.device)
        got = product(rows[0].clone(), rows[1], on_device)  # The int4 kernel overwrites its input.
        bench.expect(got[: len(owners)], apply(x))
        return product, apply, x, rows

    up, apply_up, x, rows = stack(bench.hidden, 2 * width, up_bits)
    down, apply_down, *_ = stack(width, bench.hidden, down_bits)
    fusable = up_bits == 8 and down_bits < 16
    form = Form.SWIGLU_TO_INT8 if fusable else None
    bench.begin("The experts' SwiGLU", form, can_fuse_swiglu(width))
    between = plain.swiglu(apply_up(x))
    got = Experts(up, down)(*rows, on_device)[: len(owners)]
    bench.expect(got, apply_down(between), *[between] * (down_bits < 16))


def _route(
    bench: Bench,
    runner: Any,
    run: Any,
    int8: bool,
    counted: slice,
    tokens: int = TOKENS,
    adds: bool = False,
) -> None:
    """Check an exchange. Each expert only scales its input, so that all of them can take part."""
    experts, (first, end) = runner.moe_config.num_experts, runner._gather.local
    gains = bench.random(experts, bench.hidden)
    # A grouped matmul leaves the rows after its last expert's undefined, so make them NaN.
    own = torch.cat([gains[first:end], torch.full_like(gains[:1], torch.nan)]).to(bench.device)

    def multiply(rows: Tensor, row_scales: Tensor, counts: Tensor, full: bool = False) -> Tensor:
        index = torch.arange(len(rows), device=rows.device)[:, None]
        out = rows.float() * own.index_select(0, (index >= counts.float().cumsum(0)).sum(1))
        return (out * row_scales[:, None] if int8 else out).to(bench.dtype)

    multiply.up = SimpleNamespace(takes_int8=int8)  # type: ignore[attr-defined]
    runner._experts = multiply
    # Each rank has tokens of its own.
    x, logits = (
        bench.random(tokens, width).roll(runner.moe_config.ep_rank, 1)
        for width in (bench.hidden, runner.moe_config.num_logical_experts)
    )
    slots = runner.routed_experts.slots
    held = torch.arange(experts) if slots is None else torch.from_numpy(slots.held)
    logits[::2, held[first:end]] += 4  # However many ranks there are, some tokens come here.
    logits = logits.to(bench.device)
    shares = _by_expert(
        runner._route(x, logits, gathered=run == runner._run_local_experts), experts
    )
    wanted = x * (shares[:, counted] @ gains[counted])
    if adds:
        shared_rows = bench.random(tokens, bench.hidden)
        run, wanted = partial(run, shared=partial(bench.put, shared_rows)), wanted + shared_rows
    bench.expect(run(bench.put(x), logits), wanted, *[x] * int8)
