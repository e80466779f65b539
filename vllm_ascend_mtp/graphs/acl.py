"""ACL graphs, and the attention tasks in them that take lengths from the host."""

from __future__ import annotations

from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_npu

from vllm_ascend_mtp.graphs.base import Program


@dataclass
class HostLengths:
    """Key lengths, one per request. A graph picks up the current `values` at each replay."""

    values: list[int] = field(default_factory=list)


def paged_attention(lengths: HostLengths, **arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Fused attention in BSND. In a graph, the results last until the next such call."""
    if (graphs := _capturing.get()) is not None:
        return graphs.capture_attention(lengths, arguments)
    return torch_npu.npu_fused_infer_attention_score_v2(
        **arguments, actual_seq_kvlen=lengths.values
    )


@dataclass
class _AttentionTask:
    lengths: HostLengths
    arguments: dict[str, Any]
    ready: torch_npu.npu.ExternalEvent
    bound: list[int] = field(default_factory=list)
    handle: Any = None

    def launch(self) -> None:
        self.bound = self.lengths.values
        torch_npu.npu_fused_infer_attention_score_v2.out(
            **self.arguments, actual_seq_kvlen=self.bound
        )


class AclGraphs:
    """Graphs that never run at the same time, and so share one memory pool."""

    mode = "ACL"

    def __init__(self) -> None:
        self.replays = 0
        self.updates = 0
        self._graphs: dict[str, tuple[torch_npu.npu.NPUGraph, list[_AttentionTask]]] = {}
        self._pool = torch_npu.npu.graph_pool_handle()
        self._capture_stream = torch_npu.npu.Stream()
        # One stream for all graphs: updates on several can cross and deadlock.
        self._update_stream = torch_npu.npu.Stream()
        self._tasks: list[_AttentionTask] = []
        self._shared: dict[Hashable, torch.Tensor] = {}
        self._workspace: torch.Tensor | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._graphs

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, name: str, program: Program) -> None:
        graph, self._tasks = torch_npu.npu.NPUGraph(), []
        token = _capturing.set(self)
        try:
            with torch_npu.npu.graph(graph, pool=self._pool, stream=self._capture_stream):
                program()
        finally:
            _capturing.reset(token)
        self._graphs[name] = graph, self._tasks

    def replay(self, name: str) -> None:
        """Start the graph, then release its attention tasks while the layers before them run."""
        graph, tasks = self._graphs[name]
        stream = self._update_stream
        # An update must not overtake the replay before this one.
        stream.wait_stream(torch_npu.npu.current_stream())
        graph.replay()
        self.replays += 1
        with torch_npu.npu.stream(stream):
            for task in tasks:
                if task.bound != task.lengths.values:
                    torch_npu.npu.graph_task_update_begin(stream, task.handle)
                    task.launch()
                    torch_npu.npu.graph_task_update_end(stream)
                    self.updates += 1
                # The replay waits for this even when nothing changed.
                task.ready.record(stream)

    def capture_attention(
        self, lengths: HostLengths, arguments: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # A task keeps its tensors alive, so all layers pass theirs through the same few.
        for name in ("query", "query_rope"):
            if (tensor := arguments.get(name)) is not None:
                arguments[name] = self._share(name, tensor.shape, tensor.dtype).copy_(tensor)
        query = arguments["query"]
        requests, width, heads, _ = query.shape
        lse_shape = (requests, heads, width, 1) if arguments["return_softmax_lse"] else (1,)
        out = self._share("out", query.shape, query.dtype)
        lse = self._share("lse", lse_shape, torch.float32)
        workspace = torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace(
            **arguments, actual_seq_kvlen=lengths.values
        )
        if self._workspace is None or self._workspace.numel() < workspace.numel():
            self._workspace = workspace
        arguments |= {"workspace": self._workspace, "out": [out, lse]}

        stream = torch_npu.npu.current_stream()
        task = _AttentionTask(lengths, arguments, torch_npu.npu.ExternalEvent())
        task.ready.wait(stream)
        task.ready.reset(stream)
        torch_npu.npu.graph_task_group_begin(stream)
        task.launch()
        task.handle = torch_npu.npu.graph_task_group_end(stream)
        self._tasks.append(task)
        return out, lse

    def _share(self, role: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        key = role, tuple(shape), dtype
        if key not in self._shared:
            self._shared[key] = torch.empty(shape, dtype=dtype, device="npu")
        return self._shared[key]


_capturing: ContextVar[AclGraphs | None] = ContextVar("capturing", default=None)
