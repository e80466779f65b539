"""Attention of long queries, in TND, and the merging of partial results."""

from itertools import accumulate

import torch
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.attention.fused import CAUSAL, FULL_MASK, causal_mask
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, half
from vllm_ascend_mtp.tools.doctor.cases.formulas import attend, joined

_HEADS, _SCALE = 4, 0.2
_WIDE_MODELS = "256-wide MLA", "256-wide GQA"
_QUERIES = [150, 17]
# Under PCP a piece of a prompt also attends to the step's tokens before it.
_KEYS = {"own tokens": _QUERIES, "cached context": [130, 600], "a later piece": [750, 140]}
# What the plugin gives a shard that a query sees nothing of.
_EMPTY_LSE = -1e30


def _prefill(model: str, keys_are: str) -> Case:
    counts, causal = _KEYS[keys_are], keys_are != "cached context"
    kv_heads = 2 if model.endswith("GQA") else _HEADS
    size = 256 if model in _WIDE_MODELS else 128

    def inputs(_: int) -> Inputs:
        queries, keys = (sum(_QUERIES), _HEADS), (sum(counts), kv_heads)
        tensors = {
            "query": half(*queries, size),
            "key": half(*keys, size),
            "value": half(*keys, size),
        }
        if model == "MLA":
            tensors |= {"query_rope": half(*queries, 64), "key_rope": half(*keys, 64)}
        return tensors | ({"atten_mask": causal_mask(torch.device("cpu"))} if causal else {})

    def run(**tensors: Tensor) -> Outputs:
        return torch_npu.npu_fused_infer_attention_score_v2(
            **tensors,
            actual_seq_qlen=list(accumulate(_QUERIES)),
            actual_seq_kvlen=list(accumulate(counts)),
            num_query_heads=_HEADS,
            num_key_value_heads=kv_heads,
            softmax_scale=_SCALE,
            input_layout="TND",
            sparse_mode=CAUSAL if causal else FULL_MASK,
            return_softmax_lse=True,
        )

    def reference(query: Tensor, key: Tensor, value: Tensor, **rest: Tensor) -> Outputs:
        requests = zip(
            joined(query, rest.get("query_rope")).split(_QUERIES),
            joined(key, rest.get("key_rope")).split(counts),
            value.split(counts),
            strict=True,
        )
        results = []
        for queries, keys, values in requests:
            seen = len(keys) - causal * torch.arange(len(queries)).flip(0)
            results.append(attend(queries, keys, values, seen, _SCALE))
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))

    return Case(f"{model} prefill, {keys_are}", inputs, run, reference, graphs=())


def _merge(width: int) -> Case:
    def inputs(_: int) -> Inputs:
        """Row 0 has one empty part. In row 1 all parts are empty, as they are for padding."""
        lse, out = 3 * torch.randn(3, 32), torch.randn(3, 32, width)
        lse[0, 0] = lse[:, 1] = _EMPTY_LSE
        return {"lse": lse, "out": out.masked_fill(lse[..., None] == _EMPTY_LSE, 0)}

    def run(lse: Tensor, out: Tensor) -> Outputs:
        merged, total = torch_npu.npu_attention_update(list(lse.unbind()), list(out.unbind()), 1)
        return merged, total[2:]

    def reference(lse: Tensor, out: Tensor) -> Outputs:
        return (out * lse.softmax(0)[..., None]).sum(0), lse.logsumexp(0)[2:]

    return Case(f"merge of partial attention, {width} wide", inputs, run, reference)


CASES = [
    *(_prefill(model, keys_are) for model in ("MLA", "GQA", *_WIDE_MODELS) for keys_are in _KEYS),
    _merge(128),
    _merge(512),
]
