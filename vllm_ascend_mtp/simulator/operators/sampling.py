"""Top-k and top-p filtering of logits."""

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.contract import FLOAT, INT32, Contract
from vllm_ascend_mtp.simulator.operators.registry import operator

_MAX_TOP_K = 1024


@operator("npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor")
def top_k_top_p(check: Contract, logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    check.tensor("logits", logits, FLOAT, (None, None))
    rows, vocabulary = logits.shape
    check.require(
        p is not None or k is not None,
        "p and k must not both be None",
        source="torch_npu/_op_plugin_docs.py, npu_top_k_top_p",
    )
    if p is not None:
        check.tensor("p", p, (logits.dtype,), (rows,))
    if k is not None:
        check.tensor("k", k, INT32, (rows,))
    out = logits.new_empty(logits.shape)
    if check.shapes_only:
        return out
    ascending, order = logits.float().sort(dim=-1, stable=True)
    if k is not None:
        check.indices("k", k.tolist(), 1, min(_MAX_TOP_K, vocabulary))
        kth_best = ascending.gather(1, vocabulary - k.long().unsqueeze(1))
        ascending.masked_fill_(ascending < kth_best, -torch.inf)
    if p is not None:
        for value in p.tolist():
            check.require(0 <= value <= 1, "p must lie in [0, 1], got {}", value)
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - p.float().unsqueeze(1)
        dropped[:, -1] = False
        ascending.masked_fill_(dropped, -torch.inf)
    return out.scatter_(1, order, ascending.to(logits.dtype))
