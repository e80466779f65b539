"""A worker that imports this has several faulty operators, if it is rank 1."""

import torch
import torch_npu

from tests.kernel_check import faults


def on_rank_1(_):
    return torch.distributed.get_rank() == 1


def masked_on_rank_1(options):
    return on_rank_1(options) and faults.with_full_mask(options)


for name, *how in (
    (faults.ATTENTION, faults.hidden_tile_counts(512), masked_on_rank_1),
    ("npu_add_rms_norm", faults.wrong_answer, on_rank_1),
    ("npu_format_cast", faults.refusal, on_rank_1),
    ("npu_dequant_swiglu_quant", faults.wrong_answer, on_rank_1),
    (faults.COMBINE, faults.wrong_answer, on_rank_1),
):
    setattr(torch_npu, name, faults.faulty(name, *how))


class Extension:
    """What `--worker-extension-cls` names, to have the worker import this module."""
