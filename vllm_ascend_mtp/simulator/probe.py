"""What the simulator can tell the plugin and hardware cannot."""

from collections import Counter

from vllm_ascend_mtp.simulator import runtime


class Probe:
    def counts(self) -> dict[str, int]:
        """What the calling thread has asked of the device since it started."""
        return runtime.native().counts() | {
            "attention_cache_bytes": runtime.reads.attention_cache_bytes
        }

    def ai_cpu_kernels(self) -> Counter[str]:
        """The kernels behind that count, by operator and reason. Subtract an earlier answer."""
        return Counter(runtime.native().ai_cpu_kernels())

    def begin_serving(self) -> None:
        """Refuse from now on what belongs in warm-up: captures, and new or larger collectives."""
        runtime.serving.set()
