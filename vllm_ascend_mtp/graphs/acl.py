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
    """Fused attention in BSND. In a graph, the next such call may overwrite the results."""
    if (graphs := _capturing.get()) is not None:
        return graphs.capture_attention(lengths, arguments)
    return torch_npu.npu_fused_infer_attention_score_v2(
        **arguments, actual_seq_kvlen=lengths.values
    )


@dataclass
class _AttentionTask:
    lengths: HostLengths
    arguments: dict[str, Any]
    bound: list[int] = field(default_factory=list)
    handle: Any = None

    @property
    def is_stale(self) -> bool:
        return self.bound != self.lengths.values

    def launch(self) -> None:
        self.bound = self.lengths.values
        torch_npu.npu_fused_infer_attention_score_v2.out(
            **self.arguments, actual_seq_kvlen=self.bound
        )


@dataclass
class _Gate:
    """An event at which a replay waits until the host has updated the attention tasks after it."""

    event: torch_npu.npu.ExternalEvent
    tasks: list[_AttentionTask] = field(default_factory=list)


class AclGraphs:
    """Graphs that never run at the same time, and so share one memory pool."""

    mode = "ACL"

    def __init__(self, rebinds_every_step: bool = False) -> None:
        self._gates_every_task = rebinds_every_step
        self.replays = 0
        self.updates = 0
        self._graphs: dict[str, tuple[torch_npu.npu.NPUGraph, list[_Gate]]] = {}
        self._pool = torch_npu.npu.graph_pool_handle()
        self._capture_stream = torch_npu.npu.Stream()
        # One stream for all graphs: updates on several can cross and deadlock.
        self._update_stream = torch_npu.npu.Stream()
        self._gates: list[_Gate] = []
        self._shared: dict[Hashable, torch.Tensor] = {}
        self._workspaces: dict[torch.dtype, torch.Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._graphs

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, name: str, program: Program) -> None:
        graph, self._gates = torch_npu.npu.NPUGraph(), []
        token = _capturing.set(self)
        try:
            with torch_npu.npu.graph(graph, pool=self._pool, stream=self._capture_stream):
                program()
        finally:
            _capturing.reset(token)
        self._graphs[name] = graph, self._gates

    def replay(self, name: str) -> None:
        """Every gate's event must be recorded in every replay, even if no length has changed."""
        graph, gates = self._graphs[name]
        self.replays += 1
        if not gates:
            graph.replay()
            return
        current = torch_npu.npu.current_stream()
        if not any(task.is_stale for gate in gates for task in gate.tasks):
            for gate in gates:
                gate.event.record(current)
            graph.replay()
            return
        # Start the graph, then update its tasks while the layers before them run.
        stream = self._update_stream
        stream.wait_stream(current)  # An update must not overtake the replay before this one.
        graph.replay()
        with torch_npu.npu.stream(stream):
            for gate in gates:
                for task in gate.tasks:
                    if task.is_stale:
                        torch_npu.npu.graph_task_update_begin(stream, task.handle)
                        task.launch()
                        torch_npu.npu.graph_task_update_end(stream)
                        self.updates += 1
                gate.event.record(stream)

    def capture_attention(
        self, lengths: HostLengths, arguments: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Strong references would keep the graph's pool from reusing any layer's queries.
        arguments = arguments | {
            name: torch_npu._C._weak_ref_tensor(arguments[name])
            for name in ("query", "query_rope", "dequant_scale_query")
            if arguments.get(name) is not None
        }
        query = arguments["query"]
        requests, width, heads, _ = query.shape
        lse_shape = (requests, heads, width, 1) if arguments["return_softmax_lse"] else (1,)
        out_shape = query.shape
        if arguments["input_layout"].endswith("_NBSD"):
            out_shape = query.permute(2, 0, 1, 3).shape
        out = self._share(
            "out", out_shape, torch.bfloat16 if query.dtype == torch.int8 else query.dtype
        )
        lse = self._share("lse", lse_shape, torch.float32)
        # Asking for the workspace allocates it. Its size depends only on head size and dtype.
        if query.dtype not in self._workspaces:
            ask = torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace
            self._workspaces[query.dtype] = ask(**arguments, actual_seq_kvlen=lengths.values)
        arguments |= {"workspace": self._workspaces[query.dtype], "out": [out, lse]}

        stream = torch_npu.npu.current_stream()
        task = _AttentionTask(lengths, arguments)
        self._gate(stream).tasks.append(task)
        torch_npu.npu.graph_task_group_begin(stream)
        task.launch()
        task.handle = torch_npu.npu.graph_task_group_end(stream)
        return out, lse

    def _gate(self, stream: torch_npu.npu.Stream) -> _Gate:
        """If updates are rare, each gate covers twice as many tasks as the one before.

        61 layers then need only 6 events, and the first layers still run while later ones are
        updated.
        """
        gates = self._gates
        if self._gates_every_task or not gates or len(gates[-1].tasks) == 1 << (len(gates) - 1):
            gates.append(_Gate(torch_npu.npu.ExternalEvent()))
            gates[-1].event.wait(stream)
            gates[-1].event.reset(stream)
        return gates[-1]

    def _share(self, role: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        key = role, tuple(shape), dtype
        if key not in self._shared:
            self._shared[key] = torch.empty(shape, dtype=dtype, device="npu")
        return self._shared[key]


_capturing: ContextVar[AclGraphs | None] = ContextVar("capturing", default=None)
