"""The Dynamo backend: what it refuses, and the way from a traced graph to an executable."""

import functools
import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.rules import require
from vllm_ascend_mtp.simulator.torchair import execution, source
from vllm_ascend_mtp.simulator.torchair.config import CompilerConfig
from vllm_ascend_mtp.simulator.torchair.converters import has_converter

_CONVERTERS = "torchair/_ge_concrete_graph/ge_converter"


def get_npu_backend(*, compiler_config: CompilerConfig | None = None) -> Callable[..., Any]:
    return functools.partial(
        compile_graph, config=compiler_config or CompilerConfig(), build=execution.Executable
    )


def compile_graph(
    traced: GraphModule,
    inputs: Sequence[Any],
    *,
    config: CompilerConfig,
    build: Callable[[str], execution.Executable],
) -> Callable[..., Any]:
    from functorch.compile import make_boxed_func
    from torch._functorch.aot_autograd import aot_module_simplified

    _check_traced(traced, inputs)
    if folder := os.environ.get("VLLM_ASCEND_MTP_SIM_FX_DIR"):
        source.export(traced, inputs, Path(folder))

    def convert(gm: GraphModule, example_inputs: object) -> Callable[..., Any]:
        _check_functional(gm, config)
        return make_boxed_func(build(execution.lower(gm)))

    # This pass is also what drops a call whose results are unused and whose writes are undeclared.
    return aot_module_simplified(
        traced, inputs, fw_compiler=convert, keep_inference_input_mutations=True
    )


def _check_traced(traced: GraphModule, inputs: Sequence[Any]) -> None:
    require(
        not runtime.serving.is_set(),
        "nothing may be compiled once serving has begun, since that stalls every request",
        "this plugin's warm-up rule",
    )
    reason: Any = traced.compile_subgraph_reason
    require(
        not reason.graph_break,
        f"a step must trace as one graph, but this one breaks: {reason.reason}",
        "this plugin's full-graph rule",
    )
    if not all(isinstance(value, torch.Tensor) and value.device.type == "npu" for value in inputs):
        raise NotImplementedError("Only graphs of device tensors with fixed shapes are simulated.")


def _check_functional(graph: GraphModule, config: CompilerConfig) -> None:
    called = {
        str(node.args[0] if str(node.target) == "auto_functionalized_v2" else node.target)
        for node in graph.graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
    }
    opaque = sorted(name for name in called if name.startswith("vllm."))
    require(not opaque, f"torchair cannot convert vLLM's operators: {opaque}", _CONVERTERS)
    missing = sorted(name for name in called if not has_converter(name))
    require(not missing, f"these operators have no GE converter: {missing}", _CONVERTERS)
    require(
        all(map(_bitcast_keeps_its_shape, graph.graph.nodes)),
        "GE's Bitcast adds or drops an axis where `view(dtype)` resizes the last one, so a view to "
        "another width must be followed at once by a `view` to another shape",
        f"{_CONVERTERS}/aten/view.py",
    )
    require(
        config.experimental_config.tiling_schedule_optimize
        or not any(name.startswith("air.") for name in called),
        "attention with device lengths needs experimental_config.tiling_schedule_optimize",
        "Ascend/torchair docs, torchair.ops.npu_fused_infer_attention_score",
    )


def _bitcast_keeps_its_shape(node: Node) -> bool:
    if node.target is not torch.ops.aten.view.dtype:
        return True
    return node.meta["val"].shape == node.all_input_nodes[0].meta["val"].shape or _reshaped(node)


def _reshaped(node: Node) -> bool:
    return all(
        _reshaped(user)
        if user.target is torch.ops.aten.detach.default
        else user.target is torch.ops.aten.view.default
        and user.meta["val"].shape != node.meta["val"].shape
        for user in node.users
    )
