"""A stand-in for vLLM's PCP manager, which goes unused because the plugin splits prompts itself."""

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.pcp_manager import PCPManager


class UncheckedPcpManager(PCPManager):
    @staticmethod
    @override
    def validate_config(vllm_config: VllmConfig, supports_mm_inputs: bool) -> None:
        """The platform has checked the layout. vLLM's own rule would refuse DCP for dense MLA."""
