"""An Ascend NPU on the CPU, under torch_npu's names and stricter than the hardware."""

from vllm_ascend_mtp.simulator.installation import install
from vllm_ascend_mtp.simulator.probe import Probe

__all__ = ["Probe", "install"]
