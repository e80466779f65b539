"""vLLM's runner builds a manager for PCP. The pipeline splits prompts itself, and drops it."""

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.pcp_manager import PCPManager


class UncheckedPcpManager(PCPManager):
    @staticmethod
    @override
    def validate_config(vllm_config: VllmConfig, supports_mm_inputs: bool) -> None:
        """The platform has checked the layout. vLLM's own rule would refuse DCP for dense MLA."""
