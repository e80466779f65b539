"""Patches to vLLM's engine core, and to the API server's client for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import SchedulerConfig, VllmConfig
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.metrics.stats import SchedulerStats

from vllm_ascend_mtp.compat.patching import patch_once

EVERY_LEDGER = "every_step_ledger"


@dataclass(frozen=True, slots=True)
class StepStats(CUDAGraphStat):
    ledger: dict[str, int] = field(default_factory=dict, compare=False)
    plain_forms: list[str] = field(default_factory=list, compare=False)
    experts: dict[str, float] = field(default_factory=dict, compare=False)


def widen_graph_statistics() -> None:
    """Carry our statistics in `cudagraph_stats`, which alone reaches the loggers unchanged."""
    SchedulerStats.__annotations__["cudagraph_stats"] = StepStats | None


def extend_scheduler(extended: Callable[[type, VllmConfig], type]) -> None:
    """Wrap the choice of scheduler, since `scheduler_cls` cannot combine several features."""
    stock = SchedulerConfig.get_scheduler_cls

    def get_scheduler_cls(config: SchedulerConfig) -> Callable[..., Any]:
        def build(vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> Any:
            return extended(stock(config), vllm_config)(vllm_config, *args, **kwargs)

        return build

    patch_once(SchedulerConfig, "get_scheduler_cls", get_scheduler_cls)


def gather_every_ledger() -> None:
    """Collect the ledgers of all DP engines. vLLM returns only the first engine's RPC results."""
    stock = AsyncMPClient.collective_rpc_async

    async def call(client: AsyncMPClient, method: Any, *args: Any, **kwargs: Any) -> list[Any]:
        if method != EVERY_LEDGER:
            return await stock(client, method, *args, **kwargs)
        engines = await client.call_utility_all_async("collective_rpc", method)
        return [ledger for ledgers in engines for ledger in ledgers]

    patch_once(AsyncMPClient, "collective_rpc_async", call)
