"""Ways for an operator to go wrong. Each changes the arguments of a call, or raises."""

import re
from pathlib import Path

import torch
import torch_npu

import vllm_ascend_mtp

ATTENTION = "npu_fused_infer_attention_score_v2"
CAST, NZ = "npu_format_cast", 29  # A cast of plain weights to the plain format does nothing.
DISPATCH, COMBINE = "npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"


def operators_that_serve():
    package = Path(vllm_ascend_mtp.__file__).parent
    aside = {*package.glob("simulator/**/*.py"), *package.glob("tools/**/*.py")}
    text = "".join(file.read_text() for file in set(package.rglob("*.py")) - aside)
    return set(re.findall(r"(?:torch_npu|torch\.ops\.npu)\.(npu_\w+)", text))


def faulty(name, fault, when=lambda options: True):
    def spoil(operator):
        def call(*arguments, **options):
            arguments = list(arguments)
            if when(options) and (name != CAST or arguments[1] == NZ):
                fault(arguments, options)
            return operator(*arguments, **options)

        return call

    stock = getattr(torch_npu, name)
    spoilt = spoil(stock)
    if name == ATTENTION:
        spoilt.out = spoil(stock.out)
    return spoilt


def refusal(arguments, options):
    raise RuntimeError("call aclnnSomething failed,\n  error code is 561002")


def wrong_answer(arguments, options):
    """It reads its first input one place off."""
    holder, key = (arguments, 0) if arguments else (options, "query")
    if isinstance(first := holder[key], list):
        holder[key] = [first[0].roll(1, -1), *first[1:]]
    else:
        holder[key] = first.roll(1, -1)


def with_full_mask(options):
    return options.get("sparse_mode") == 0 and options.get("atten_mask") is not None


def reading_mask_as(change):
    def fault(_, options):
        options["atten_mask"] = change(options["atten_mask"]).contiguous()

    return fault


def unmasked_from(key):
    return reading_mask_as(
        lambda mask: mask & (torch.arange(mask.shape[-1], device=mask.device) < key)
    )


def hidden_tile_counts(tile):
    """As a kernel does whose softmax over a tile of nothing but hidden keys is uniform."""

    def change(mask):
        tiles = [part & ~part.all(-1, keepdim=True) for part in mask.split(tile, -1)]
        return torch.cat(tiles, -1)

    return reading_mask_as(change)


def other_ranks_rows_count(arguments, _):
    arguments[5] = arguments[5].clamp(min=0)
