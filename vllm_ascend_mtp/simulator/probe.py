"""What the simulator can tell the plugin and hardware cannot."""

from vllm_ascend_mtp.simulator import runtime


class Probe:
    def counts(self) -> dict[str, int]:
        """What the calling thread has asked of the device since it started."""
        return runtime.native().counts() | {
            "attention_cache_bytes": runtime.reads.attention_cache_bytes
        }

    def begin_serving(self) -> None:
        """Refuse from now on what belongs in warm-up: captures, and new or larger collectives."""
        runtime.serving.set()
