"""Counters and checks that the simulator offers to the plugin, and that hardware lacks."""

from collections import Counter

from vllm_ascend_mtp.simulator import runtime


class Probe:
    def counts(self) -> dict[str, int]:
        """What the calling thread has asked of the device since it started."""
        return runtime.native().counts() | {
            "attention_cache_bytes": runtime.reads.attention_cache_bytes
        }

    def ai_cpu_kernels(self) -> Counter[str]:
        """Running totals of the AI CPU kernels, by operator and reason."""
        return Counter(runtime.native().ai_cpu_kernels())

    def begin_serving(self) -> None:
        """Refuse from now on what belongs in warm-up: captures, and new or larger collectives."""
        runtime.serving.set()
