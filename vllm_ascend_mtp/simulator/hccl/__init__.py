"""The `hccl` backend of torch.distributed, on Gloo over loopback."""

from vllm_ascend_mtp.simulator.hccl.backend import ProcessGroupHCCL, register
from vllm_ascend_mtp.simulator.hccl.buffers import held_bytes
from vllm_ascend_mtp.simulator.hccl.communicator import Communicator, find_communicator

__all__ = ["Communicator", "ProcessGroupHCCL", "find_communicator", "held_bytes", "register"]
