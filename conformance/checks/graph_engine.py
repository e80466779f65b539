"""Lets the real torchair run up to the point where it hands a graph to GE, which needs CANN."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

# Not the CPU: torchair converts host tensors in other ways than a device's.
DEVICE = "meta"
_CONVERTER = "torchair._ge_concrete_graph.fx2ge_converter"
_NEED_CANN = (
    "torchair.core._backend.initialize_graph_engine",
    f"{_CONVERTER}.initialize_graph_engine",
    f"{_CONVERTER}._update_constplaceholder_attr_from_inputs",
    f"{_CONVERTER}._update_internal_format_from_inputs",
    "torchair.ge._ge_graph.GeGraph.compile",
)


@dataclass
class Handover:
    graphs: list[list[str]] = field(default_factory=list)
    """The GE operators of each graph that torchair loaded."""
    refusals: list[str] = field(default_factory=list)
    """Conversion goes on past a node that fails, so that one run names them all."""


@contextmanager
def graph_engine() -> Iterator[Handover]:
    from torchair._ge_concrete_graph import compat_ir
    from torchair._ge_concrete_graph.fx2ge_converter import GeConcreteGraph, set_ge_outputs
    from torchair.ge._ge_graph import GeGraph

    handover, parse_node = Handover(), GeConcreteGraph.parse_node

    def convert_node(graph: Any, target: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        try:
            return parse_node(graph, target, args, kwargs, meta)
        except Exception as error:
            trace = graph._converter_ctx.node.stack_trace or ""
            line = [line.strip() for line in trace.splitlines() if line.strip(" ^~")][-1:]
            handover.refusals.append(f"{target} at {line}: {str(error)[:200]}")
            stand_in = graph._create_mock_node_for_op(target, args, kwargs)
            set_ge_outputs(stand_in, meta)
            return stand_in

    def load(graph: Any, *args: Any, **kwargs: Any) -> None:
        handover.graphs.append([operator.type for operator in graph.op])

    def run(graph: Any, inputs: Any, assigned: Any = None) -> list[Any]:
        return assigned or []

    with ExitStack() as patches:
        for name in _NEED_CANN:
            patches.enter_context(mock.patch(name))
        patches.enter_context(mock.patch.object(GeConcreteGraph, "parse_node", convert_node))
        patches.enter_context(mock.patch.multiple(GeGraph, load=load, run=run))
        patches.enter_context(mock.patch.object(compat_ir, "is_cann_compat", return_value=""))
        # Some converters first ask CANN whether it has their operator.
        cann = patches.enter_context(mock.patch("torchair.ge.ge_custom._torchair"))
        cann.get_registered_ir_def.return_value = "SUCCESS", (), (), ()
        patches.enter_context(torch.inference_mode())
        # torchair gives the same advice about frozen parameters for every graph.
        patches.enter_context(warnings.catch_warnings(record=True))
        yield handover


@contextmanager
def process_groups(rank: int, world_size: int, groups: dict[str, list[int]]) -> Iterator[None]:
    """Under the names that a graph uses. They connect to nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        for name, ranks in groups.items():
            with mock.patch.object(dist.distributed_c10d, "_process_group_name", return_value=name):
                dist.new_group(ranks)
        yield
    finally:
        dist.destroy_process_group()
