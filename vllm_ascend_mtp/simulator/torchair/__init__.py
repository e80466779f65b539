"""`torchair`: Dynamo and AOTAutograd really run, and the simulated device stands in for GE."""

from vllm_ascend_mtp.simulator.torchair import inference, ops
from vllm_ascend_mtp.simulator.torchair.backend import get_npu_backend
from vllm_ascend_mtp.simulator.torchair.config import CompilerConfig

__all__ = ["CompilerConfig", "get_npu_backend", "inference", "ops"]
