"""The contracts of sparse attention and of the fused prolog. `doctor` checks their numbers."""

import pytest
import torch

from tests.simulator.operators.legal_calls import LEGAL
from tests.simulator.operators.support import assert_refused, int32, moved, operator, run, zeros
from vllm_ascend_mtp.simulator.operators.formats import NZ
from vllm_ascend_mtp.simulator.rules import ContractError

INDEXER, SCATTER = "npu_lightning_indexer", "npu_scatter_nd_update_"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (INDEXER, {"sparse_count": 2049}, "sparse_count must be"),
        (INDEXER, {"query": zeros(2, 65, 128), "weights": zeros(2, 65)}, "query heads"),
        (INDEXER, {"actual_seq_lengths_key": int32([33])}, "the key lengths"),
        (INDEXER, {"block_table": int32([[1, 2]])}, "block"),
        (SCATTER, {"indices": int32([[0, 3], [1, -1]])}, "indices"),
    ],
)
def test_a_broken_rule_is_named(name, change, message):
    assert_refused(name, LEGAL[name] | change, message)


def test_two_writes_to_one_place_leave_it_undefined():
    out = run(SCATTER, **LEGAL[SCATTER] | {"indices": int32([[1, 3], [1, 3]])})
    assert out.isnan().any(dim=-1).nonzero().tolist() == [[1, 3]]


def attend(listed, **more):
    latents = zeros(2, 16, 1, 512).to("npu")
    arguments = {
        "query": zeros(1, 4, 512),
        "query_rope": zeros(1, 4, 64),
        "key_rope": zeros(2, 16, 1, 64),
        "sparse_indices": int32([[listed]]),
        "block_table": int32([[1, 0]]),
        "actual_seq_lengths_query": int32([1]),
        "actual_seq_lengths_kv": int32([20]),
    }
    options = {"layout_query": "TND", "layout_kv": "PA_BSND", "attention_mode": 2} | more
    return operator("npu_sparse_flash_attention")(
        key=latents, value=latents, scale_value=1.0, **moved(arguments, "npu"), **options
    )[0]


@pytest.mark.parametrize(
    ("listed", "options", "message"),
    [
        ([3, -1, 5], {}, "every -1 last"),
        ([3, 3, 5], {}, "must not repeat"),
        ([3, 20, -1], {}, "sparse_indices"),
        ([3, 5, -1], {"return_softmax_lse": True}, "gives no softmax LSE"),
    ],
)
def test_a_wrong_selection_is_refused(listed, options, message):
    assert attend([19, 3, -1]).cpu().eq(0).all()
    with pytest.raises(ContractError, match=message):
        attend(listed, **options)


def test_nan_spoils_only_the_rows_that_list_it():
    latents = zeros(1, 16, 1, 512) + 1
    latents[0, 1] = torch.nan
    latents = moved(latents, "npu")
    arguments = {
        "query": zeros(2, 4, 512),
        "query_rope": zeros(2, 4, 64),
        "key_rope": zeros(1, 16, 1, 64),
        "sparse_indices": int32([[[0, -1]], [[0, 1]]]),
        "block_table": int32([[0]]),
        "actual_seq_lengths_query": int32([2]),
        "actual_seq_lengths_kv": int32([2]),
    }
    options = {"layout_query": "TND", "layout_kv": "PA_BSND", "attention_mode": 2}
    out = operator("npu_sparse_flash_attention")(
        key=latents, value=latents, scale_value=1.0, **moved(arguments, "npu"), **options
    )[0].cpu()
    assert (out[0] == 1).all()
    assert out[1].isnan().all()


def to_nz(weight):
    torch.npu.config.allow_internal_format = True
    return operator("npu_format_cast")(weight, NZ)


def prolog(hidden=1024, slot=31, tile=to_nz, transposed=False):
    shapes = (hidden, 1536), (1536, 192), (hidden, 576)
    down, up, entry = (tile(zeros(*shape).to("npu")) for shape in shapes)
    shapes = (1, hidden), (1, 128, 512), (1536,), (512,), (1, 64), (2, 16, 1, 512), (2, 16, 1, 64)
    x, key_up, *gains, angle, latents, ropes = (zeros(*shape).to("npu") for shape in shapes)
    if transposed:
        ropes = ropes.view(2, 1, 16, 64).transpose(1, 2)
    index = torch.tensor([slot]).to("npu")
    return operator("npu_mla_prolog_v3")(
        x, down, up, key_up, entry, *gains, angle, angle, latents, ropes, cache_index=index
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": 256}, "He"),
        ({"slot": 32}, "cache_index"),
        ({"tile": torch.clone}, "NZ format"),
        ({"transposed": True}, "kr_cache must have dense strides"),
    ],
)
def test_the_prolog_takes_only_its_sizes_strides_slots_and_tiled_weights(change, message):
    assert prolog()[0].shape == (1, 1, 512)
    with pytest.raises(ContractError, match=message):
        prolog(**change)
