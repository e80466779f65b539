"""Attention of 1 to 16 queries a request, in BSND."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.attention.fused import CAUSAL, FULL_MASK, causal_mask
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, KeyLengths, Outputs, half
from vllm_ascend_mtp.tools.doctor.cases.formulas import attend, joined

_HEADS, _BLOCK_SIZE, _TABLE_WIDTH = 8, 128, 6
_CAPACITY = _BLOCK_SIZE * _TABLE_WIDTH
# By trial, the keys that each request's first query sees. Masks are reported to fail past 512.
_SEEN = ((600, 3, 126), (530, 250, 9), (700, 1, 300))
_USE_EXACT = """Serve with --additional-config '{"lengths": "exact"}', which uses no such mask."""

Attention = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Decode:
    model: Literal["MLA", "GQA"]
    form: Literal["masked", "causal", "history", "own tokens"]
    """The last two are the halves of exact lengths under DCP."""
    width: int
    requests: int = 3
    shard: bool = False
    """Returns the log-sum-exp, and the last request has nothing in the cache."""
    dtype: torch.dtype = torch.bfloat16
    heads_first: bool = False
    """The layout of results when one rank has all of DeepSeek's heads."""
    gqa_head_size: int = 128

    def case(self) -> Case:
        name = f"{self.model} decode, {self.form}, {self.requests} x {self.width}"
        name += ", DCP" * self.shard + ", fp16" * (self.dtype == torch.float16)
        name += ", heads first" * self.heads_first + ", heads of 256" * (self.gqa_head_size == 256)
        if self.form == "masked":
            return Case(name, self.inputs, self.run, self.reference, ("acl",), _USE_EXACT)
        return Case(name, self.inputs, self.run, self.reference)

    @property
    def kv_heads(self) -> int:
        return 1 if self.model == "MLA" else 2

    @property
    def scale(self) -> float:
        """A large scale, so that one key too many or too few changes the result."""
        return 0.1 if self.model == "MLA" else 0.2

    def inputs(self, trial: int) -> Inputs:
        seen = self._seen(trial)
        rows = (self.requests, self.width, _HEADS)
        if self.model == "MLA":
            queries = {"query": half(*rows, 512), "query_rope": half(*rows, 64)}
            widths = {"key": 512, "key_rope": 64}
        else:
            size = self.gqa_head_size
            queries, widths = {"query": half(*rows, size)}, {"key": size, "value": size}
        length = self.width if self.form == "own tokens" else _CAPACITY
        # Entries past a request's end are large, so that attending to one changes the result.
        stale = (torch.arange(length) >= seen[:, -1:])[:, :, None, None]
        keys = {
            name: half(self.requests, length, self.kv_heads, width) * (1 + 7 * stale)
            for name, width in widths.items()
        }
        floats = {name: tensor.to(self.dtype) for name, tensor in (queries | keys).items()}
        inputs = {**floats, "seen": seen, **self._masking(seen)}
        if self.form == "own tokens":
            return inputs
        order = torch.randperm(self.requests * _TABLE_WIDTH)
        for name in keys:
            inputs[name] = inputs[name].view(len(order), _BLOCK_SIZE, -1)[order.argsort()]
        lengths = seen[:, -1]
        if self.form == "masked":
            lengths = (lengths // _BLOCK_SIZE + 1 + trial % 2).clamp(max=_TABLE_WIDTH) * _BLOCK_SIZE
        table = order.int().view(self.requests, -1)
        return inputs | {"block_table": table, "paged": KeyLengths(lengths.tolist())}

    def run(self, seen: Tensor, paged: Attention | None = None, **tensors: Tensor) -> Outputs:
        arguments: dict[str, Any] = {
            "value": tensors["key"],
            "num_query_heads": _HEADS,
            "num_key_value_heads": self.kv_heads,
            "softmax_scale": self.scale,
            "input_layout": "BSND_NBSD" if self.heads_first else "BSND",
            "sparse_mode": CAUSAL if self._is_causal else FULL_MASK,
            "return_softmax_lse": self.shard,
            **tensors,
        }
        if paged is None:
            out, lse = torch_npu.npu_fused_infer_attention_score_v2(**arguments)
        else:
            out, lse = paged(**arguments, block_size=_BLOCK_SIZE)
        if self.heads_first:
            out = out.permute(1, 2, 0, 3)
        return (out, lse.transpose(1, 2)) if self.shard else out

    def reference(self, seen: Tensor, query: Tensor, **tensors: Any) -> Outputs:
        def by_request(name: str) -> Any:
            if name not in tensors or self.form == "own tokens":
                return tensors.get(name)
            blocks = tensors[name][tensors["block_table"]]
            return blocks.view(self.requests, _CAPACITY, self.kv_heads, -1)

        queries = joined(query, tensors.get("query_rope"))
        keys = joined(by_request("key"), by_request("key_rope"))
        values = by_request("key" if self.model == "MLA" else "value")
        results = [
            attend(queries[i], keys[i], values[i], seen[i], self.scale) for i in range(len(seen))
        ]
        out, lse = (torch.stack(parts) for parts in zip(*results, strict=True))
        return (out, lse) if self.shard else out

    @property
    def _is_causal(self) -> bool:
        return self.form in ("causal", "own tokens") and self.width > 1

    def _seen(self, trial: int) -> Tensor:
        steps = torch.arange(self.width)
        if self.form == "own tokens":
            return (1 + steps).repeat(self.requests, 1)
        seen = torch.tensor(_SEEN[trial][: self.requests])[:, None] + steps * (
            self.form != "history"
        )
        if self.shard:
            seen[-1] = 0
        return seen

    def _masking(self, seen: Tensor) -> Inputs:
        if self.form == "masked":
            return {"atten_mask": torch.arange(_CAPACITY) >= seen[:, None, :, None]}
        return {"atten_mask": causal_mask(torch.device("cpu"))} if self._is_causal else {}


def _forms(model: Literal["MLA", "GQA"]) -> list[Decode]:
    return [
        Decode(model, "masked", 1),
        Decode(model, "masked", 4),
        Decode(model, "masked", 16),
        Decode(model, "masked", 1, requests=1),
        Decode(model, "masked", 4, requests=1),
        Decode(model, "causal", 1),
        Decode(model, "causal", 4),
        Decode(model, "causal", 16),
        *(
            Decode(model, form, width, shard=True)
            for form in ("masked", "history", "own tokens")
            for width in (1, 4)
        ),
    ]


CASES = [
    form.case()
    for form in (
        *_forms("MLA"),
        *_forms("GQA"),
        Decode("GQA", "masked", 1, dtype=torch.float16),
        Decode("GQA", "masked", 1, gqa_head_size=256),
        Decode("GQA", "masked", 4, gqa_head_size=256),
        Decode("GQA", "causal", 4, gqa_head_size=256),
        Decode("MLA", "masked", 4, heads_first=True),
        Decode("MLA", "causal", 4, heads_first=True),
        # A prompt's absorbed rows.
        Decode("MLA", "causal", 16, heads_first=True),
        Decode("MLA", "history", 16, shard=True),
        Decode("MLA", "own tokens", 16, shard=True),
    )
]
