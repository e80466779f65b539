"""`torchair.inference.cache_compile`.

Like the real one, it keeps the graph and Dynamo's rewritten bytecode, and loads them with no guard.
A cached graph therefore runs even if it does not match this process's model.
"""

import functools
import hashlib
import importlib
import inspect
import logging
import marshal
import shutil
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.distributed as dist

from vllm_ascend_mtp.simulator.rules import require
from vllm_ascend_mtp.simulator.torchair.backend import compile_graph
from vllm_ascend_mtp.simulator.torchair.config import CompilerConfig
from vllm_ascend_mtp.simulator.torchair.execution import Executable

logger = logging.getLogger("torchair")


def cache_compile(
    func: MethodType,
    *,
    cache_dir: str,
    config: CompilerConfig | None = None,
    dynamic: bool = True,
    ge_cache: bool = False,
) -> Callable[..., Any]:
    require(
        isinstance(func, MethodType) and isinstance(func.__self__, torch.nn.Module),
        "only a method of a torch.nn.Module can be cached",
        "torchair/inference/_cache_compiler.py",
    )
    config = config or CompilerConfig()
    # The real cache key contains nothing more than this.
    rank = dist.get_rank() if dist.is_initialized() else 0
    key = hashlib.sha256(f"{func.__self__} {config} {dynamic} {ge_cache} {rank}".encode())
    return _Cached(func, Path(cache_dir, key.hexdigest(), func.__name__), config, dynamic)


class _Cached:
    def __init__(
        self, method: MethodType, folder: Path, config: CompilerConfig, dynamic: bool
    ) -> None:
        self._method = method
        self._file = folder / "compiled_module"
        self._config = config
        self._dynamic = dynamic
        self._run: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> Any:
        if self._run is None and self._file.exists():
            try:
                self._run = self._load(inspect.stack(0)[1].frame.f_globals)
            except (EOFError, ValueError, TypeError, SyntaxError) as error:
                logger.warning("Removing the unreadable cache %s: %s", self._file, error)
                shutil.rmtree(self._file.parent)
        with torch.no_grad():
            return self._compile_and_save(args) if self._run is None else self._run(*args)

    def _compile_and_save(self, args: tuple[Any, ...]) -> Any:
        sources = []

        def build(lowered: str) -> Executable:
            sources.append(lowered)
            return Executable(lowered)

        backend = functools.partial(compile_graph, config=self._config, build=build)
        self._run = torch.compile(
            self._method, backend=backend, fullgraph=True, dynamic=self._dynamic
        )
        result = self._run(*args)
        entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(self._method.__code__)
        require(
            len(entries) == len(sources) == 1,
            "a cached method must be compiled exactly once, so each graph needs code of its own",
            "torchair/inference/_cache_compiler.py",
        )
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.write_bytes(marshal.dumps((entries[0].code, sources[0])))
        return result

    def _load(self, callers_globals: dict[str, Any]) -> Callable[..., Any]:
        code, lowered = marshal.loads(self._file.read_bytes())
        namespace = dict(callers_globals)
        for name in code.co_names:
            if name.startswith("__compiled_fn"):
                namespace[name] = Executable(lowered)
            elif name.startswith("__import_"):
                module = name.removeprefix("__import_").replace("_dot_", ".")
                namespace[name] = importlib.import_module(module)
        return MethodType(FunctionType(code, namespace), self._method.__self__)
