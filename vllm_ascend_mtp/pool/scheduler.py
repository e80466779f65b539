"""What a server with a pool adds to its scheduler."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler


class PoolScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A load is not ordered with a step in flight, which may still write a block that was freed.
        # vLLM defers frees only on a consumer, but with a pool a prefill server loads blocks too.
        self.defer_block_free = self.vllm_config.max_concurrent_batches > 1
