"""Graphs that Dynamo traces and torchair compiles for Ascend's graph engine.

torchair is imported only where it is used, because importing it changes Dynamo for the process.
"""

from __future__ import annotations

from types import FunctionType, MethodType
from typing import Any, Literal

import torch
import torch_npu

from vllm_ascend_mtp.graphs.base import Program
from vllm_ascend_mtp.graphs.cache import GraphCache


def paged_attention(lengths: torch.Tensor, **arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Fused attention with key lengths on the device. Outside a graph the host must read them."""
    if torch.compiler.is_compiling():
        # `torchair` itself is a lazy proxy, which Dynamo refuses to import.
        from torchair.ops import npu_fused_infer_attention_score_v2

        return npu_fused_infer_attention_score_v2(**arguments, actual_seq_kvlen=lengths)
    return torch_npu.npu_fused_infer_attention_score_v2(
        **arguments, actual_seq_kvlen=lengths.tolist()
    )


class TorchairGraphs:
    mode = "torchair"
    updates = 0

    def __init__(self, cache: GraphCache | None) -> None:
        import torchair

        self.replays = 0
        self._cache = cache
        self._graphs: dict[str, Program] = {}
        self._config = torchair.CompilerConfig()
        self._config.experimental_config.frozen_parameter = True
        # Attention's tiling depends on its lengths, so it too has to be computed on the device.
        self._config.experimental_config.tiling_schedule_optimize = True

    def __contains__(self, name: str) -> bool:
        return name in self._graphs

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, name: str, program: Program) -> None:
        import torchair

        method = _Traceable(program).method_named(name)
        if self._cache is None:
            backend = torchair.get_npu_backend(compiler_config=self._config)
            self._graphs[name] = torch.compile(
                method, backend=backend, fullgraph=True, dynamic=False
            )
            self._run(name, "default")
            return
        with self._cache.folder(name) as folder:
            self._graphs[name] = torchair.inference.cache_compile(
                method, config=self._config, dynamic=False, cache_dir=str(folder), ge_cache=True
            )
            self._run(name, "default")

    def replay(self, name: str) -> None:
        self._run(name, "fail_on_recompile")
        self.replays += 1

    def _run(self, name: str, stance: Literal["default", "fail_on_recompile"]) -> None:
        """Everywhere else the worker keeps Dynamo switched off."""
        with torch.compiler.set_stance(stance):
            self._graphs[name]()


class _Traceable(torch.nn.Module):
    """torchair caches only the methods of a module."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program

    def forward(self) -> None:
        self.program()

    def method_named(self, name: str) -> MethodType:
        """Each graph needs its own code object, or Dynamo and torchair would see a recompile."""
        code = _Traceable.forward.__code__.replace(co_name=name, co_qualname=name)
        return MethodType(FunctionType(code, globals()), self)
