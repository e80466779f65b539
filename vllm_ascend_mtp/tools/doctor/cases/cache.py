"""Writing to the paged cache, where slot -1 must write nothing, and reading it back."""

import torch
import torch_npu
from torch import Tensor

from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, Outputs, half
from vllm_ascend_mtp.tools.doctor.cases.formulas import angles, rms_norm, rotate_interleaved

_BLOCKS, _BLOCK_SIZE, _TOKENS = 8, 128, 6


def _slots() -> Tensor:
    slots = torch.randperm(_BLOCKS * _BLOCK_SIZE)[:_TOKENS]
    slots[[1, -1]] = -1
    return slots


def _written(cache: Tensor, slots: Tensor, entries: Tensor) -> Tensor:
    cache.flatten(0, 1)[slots[slots >= 0]] = entries[slots >= 0]
    return cache


def _mla_inputs(_: int) -> Inputs:
    return {
        "kv": half(_TOKENS, 1, 1, 576),
        "gain": half(512),
        **angles(_TOKENS, 1, 1, 64),
        "slots": _slots(),
        "ropes": half(_BLOCKS, _BLOCK_SIZE, 1, 64),
        "latents": half(_BLOCKS, _BLOCK_SIZE, 1, 512),
    }


def _write_mla(
    kv: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, **caches: Tensor
) -> Outputs:
    ropes, latents = caches["ropes"], caches["latents"]
    rope, latent = torch_npu.npu_kv_rmsnorm_rope_cache_v2(
        kv, gain, cos, sin, slots, ropes, latents, epsilon=1e-6, cache_mode="PA", is_output_kv=True
    )
    return ropes, latents, rope, latent


def _expect_mla(
    kv: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, **caches: Tensor
) -> Outputs:
    """Under DCP a token with slot -1 belongs to another rank, and this one still attends to it."""
    rope, latent = rotate_interleaved(kv[..., 512:], cos, sin), rms_norm(kv[..., :512], gain)
    ropes = _written(caches["ropes"], slots, rope[:, 0])
    return ropes, _written(caches["latents"], slots, latent[:, 0]), rope, latent


def _gqa_inputs(_: int) -> Inputs:
    caches = {name: half(_BLOCKS, _BLOCK_SIZE, 2, 128) for name in ("keys", "values")}
    return {
        "key": half(_TOKENS, 2, 128),
        "value": half(_TOKENS, 2, 128),
        "slots": _slots(),
    } | caches


def _write_gqa(key: Tensor, value: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Outputs:
    torch_npu.npu_scatter_pa_kv_cache(key, value, keys, values, slots, cache_mode="Norm")
    return keys, values


def _expect_gqa(key: Tensor, value: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Outputs:
    return _written(keys, slots, key), _written(values, slots, value)


def _gather(name: str, heads: int, widths: tuple[int, int]) -> Case:
    pieces = [(0, 130), (_BLOCK_SIZE, 200)]

    def inputs(_: int) -> Inputs:
        first, second = (half(_BLOCKS, _BLOCK_SIZE, heads, width) for width in widths)
        offsets, counts = torch.tensor(pieces, dtype=torch.int32).T.contiguous()
        table = torch.randperm(_BLOCKS, dtype=torch.int32).view(len(pieces), -1)
        return {"first": first, "second": second, "table": table, "at": offsets, "counts": counts}

    def run(first: Tensor, second: Tensor, table: Tensor, at: Tensor, counts: Tensor) -> Outputs:
        total = sum(count for _, count in pieces)
        packed = tuple(first.new_empty(total, heads, width) for width in widths)
        torch_npu.npu_gather_pa_kv_cache(first, second, table, counts, *packed, seq_offset=at)
        return packed

    def reference(first: Tensor, second: Tensor, table: Tensor, **_: Tensor) -> Outputs:
        def read(cache: Tensor) -> Tensor:
            rows = zip(cache[table].flatten(1, 2), pieces, strict=True)
            return torch.cat([row[offset : offset + count] for row, (offset, count) in rows])

        return read(first), read(second)

    return Case(f"{name} cache gather", inputs, run, reference, graphs=())


CASES = [
    Case("MLA cache write, with slot -1", _mla_inputs, _write_mla, _expect_mla),
    Case("GQA cache write, with slot -1", _gqa_inputs, _write_gqa, _expect_gqa),
    _gather("MLA", 1, (512, 64)),
    _gather("GQA", 2, (128, 128)),
]
