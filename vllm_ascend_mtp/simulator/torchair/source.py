"""FX graphs as Python source, which is how they are cached and handed to other processes."""

import os
import pprint
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import GraphModule
from torch.fx.graph_module import _format_import_block
from torch.package import sys_importer

_DEVICE = re.compile(r"device\(type='npu'(, index=\d+)?\)|'npu(:\d+)?'")


def source_of(graph: GraphModule) -> str:
    """A module that defines `forward(self, *inputs)`, which makes no use of `self`."""
    if constants := graph.graph.find_nodes(op="get_attr"):
        raise NotImplementedError(f"Constants in a graph are not simulated: {constants}.")
    for node in graph.graph.nodes:
        node.type = None  # The annotation of a weight would import vLLM.
    code = graph.graph.python_code(root_module="self")
    used = {name: value for name, value in code.globals.items() if name in code.src}
    return f"import torch\n{_format_import_block(used, sys_importer)}\n{code.src}"


def load(source: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    return namespace["forward"]


def export(graph: GraphModule, inputs: Sequence[Any], folder: Path) -> None:
    """docs/simulator.md describes the file."""
    groups = dist.distributed_c10d._world.pg_names
    body = _DEVICE.sub("DEVICE", source_of(graph))
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if groups else (0, 1)
    facts = {
        "DEVICE": "cpu",
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "GROUPS": {
            name: dist.get_process_group_ranks(group)
            for group, name in groups.items()
            if repr(name) in body
        },
        "INPUTS": [_describe(value) for value in inputs],
    }
    tail = "".join(
        f"\n{name} = {pprint.pformat(value, width=200)}" for name, value in facts.items()
    )
    traced = torch._guards.TracingContext.get_traced_code() or []
    name = traced[0].co_name if traced else "graph"
    serial = torch._guards.CompileContext.current_compile_id()
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"\W", "_", f"{name}_rank{rank}_{os.getpid()}_{serial}")
    (folder / f"{stem}.py").write_text(f"{body}{tail}\n")


def _describe(value: torch.Tensor) -> dict[str, Any]:
    return {
        "shape": tuple(value.shape),
        "stride": value.stride(),
        "dtype": value.dtype,
        "parameter": isinstance(value, torch.nn.Parameter),
    }
