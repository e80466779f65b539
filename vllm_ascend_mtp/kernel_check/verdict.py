"""Runs the checks, and has all ranks agree on which forms to use."""

import torch
import torch_npu
from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.config.model_traits import is_sparse
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.kernel_check.mask import masking_faults

logger = init_logger("vllm.ascend_mtp")


def check_kernels(config: VllmConfig, device: torch.device) -> None:
    if Settings.of(config).lengths == "exact" or is_sparse(config.model_config):
        return
    if faults := masking_faults(config, device):
        withdrawn[Form.MASKED_ATTENTION] = faults[0]
        logger.warning(
            'Masked attention failed its start-up test, so all ranks switch to lengths: "exact"'
            ", which makes the host wait for the device: %s",
            faults[0],
        )
    torch_npu.npu.empty_cache()
