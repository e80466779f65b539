"""Every form in which the plugin calls a vendor operator. A new form gets a `Case` here."""

import torch_npu  # noqa: F401 - gives torch its `npu` device

from vllm_ascend_mtp.doctor.cases import (
    cache,
    collectives,
    decode,
    experts,
    layers,
    prefill,
    tensors,
)

CASES = [
    *layers.CASES,
    *cache.CASES,
    *decode.CASES,
    *prefill.CASES,
    *experts.CASES,
    *tensors.CASES,
]
PAIR_CASES = collectives.CASES
