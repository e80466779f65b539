"""Cache writes and reads against plain indexing."""

import pytest
import torch

from tests.simulator.operators.legal_calls import LEGAL
from tests.simulator.operators.support import (
    assert_rounds_to,
    int32,
    moved,
    operator,
    rand,
    run,
    run_in_place,
    zeros,
)
from vllm_ascend_mtp.simulator.rules import ContractError

LATENT_WRITES = ["npu_kv_rmsnorm_rope_cache", "npu_kv_rmsnorm_rope_cache_v2"]


def written(cache, slots, rows):
    cache = cache.clone()
    for slot, row in zip(slots, rows, strict=True):
        if slot != -1:
            cache[slot // 16, slot % 16] = row
    return cache


@pytest.mark.parametrize("name", LATENT_WRITES)
@pytest.mark.parametrize("slots", [[31, 0, 17, 4], [-1, 20, -1, 3], [-1] * 4])
def test_latent_write(name, slots):
    kv, gamma, cos, sin = rand(2, 1, 2, 576), rand(512), rand(2, 1, 2, 32), rand(2, 1, 2, 32)
    arguments = {
        "kv": kv,
        "gamma": gamma,
        "cos": cos.repeat(1, 1, 1, 2),
        "sin": sin.repeat(1, 1, 1, 2),
        "index": torch.tensor(slots),
        "k_cache": rand(2, 16, 1, 64),
        "ckv_cache": rand(2, 16, 1, 512),
        "epsilon": 0.1,
        "cache_mode": "PA",
    }
    rope, latent = run(name, **arguments, is_output_kv=True)[-2:]
    x, even, odd = kv[..., :512].double(), kv[..., 512::2].double(), kv[..., 513::2].double()
    assert_rounds_to(latent, torch.nn.functional.rms_norm(x, (512,), gamma.double(), 0.1))
    assert_rounds_to(rope, torch.cat((even * cos - odd * sin, odd * cos + even * sin), -1))
    after = run_in_place(name, **arguments)
    for cache, rows in (("k_cache", rope), ("ckv_cache", latent)):
        assert torch.equal(after[cache], written(arguments[cache], slots, rows.view(4, -1)))


@pytest.mark.parametrize("name", LATENT_WRITES)
def test_latent_outputs_are_undefined_unless_asked_for(name):
    assert all(result.isnan().all() for result in run(name, **LEGAL[name])[-2:])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_scatter(dtype):
    slots = [18, -1, 0, -1]
    arguments = {
        "key": rand(4, 2, 8),
        "value": rand(4, 2, 4),
        "key_cache": rand(2, 16, 2, 8),
        "value_cache": rand(2, 16, 2, 4),
        "slot_mapping": torch.tensor(slots, dtype=dtype),
    }
    after = run_in_place("npu_scatter_pa_kv_cache", **arguments, cache_mode="Norm")
    for name in ("key", "value"):
        cache = f"{name}_cache"
        assert torch.equal(after[cache], written(arguments[cache], slots, arguments[name]))


@pytest.mark.parametrize(("lengths", "cumulative"), [([20, 0, 3], False), ([0, 20, 20, 23], True)])
def test_gather(lengths, cumulative):
    caches = {"key_cache": rand(4, 16, 2, 8), "value_cache": rand(4, 16, 2, 16)}
    after = run_in_place(
        "npu_gather_pa_kv_cache",
        **caches,
        block_tables=int32([[99, 3, 0], [99, 99, 99], [2, 99, 99]]),
        seq_lens=int32(lengths),
        key=zeros(23, 2, 8),
        value=zeros(23, 2, 16),
        seq_offset=int32([16, 0, 0]),
        is_seq_lens_cumsum=cumulative,
    )
    for name in ("key", "value"):
        cache = caches[f"{name}_cache"]
        assert torch.equal(after[name], torch.cat((cache[3], cache[0, :4], cache[2, :3])))


def test_gather_cannot_address_a_cache_past_int32():
    def gather(blocks):
        arguments = moved(LEGAL["npu_gather_pa_kv_cache"], "meta")
        for name in ("key_cache", "value_cache"):
            arguments[name] = arguments[name].new_empty(blocks, *arguments[name].shape[1:])
        operator("npu_gather_pa_kv_cache")(**arguments)

    gather(2**22)
    with pytest.raises(ContractError, match="at most 2\\^31 elements"):
        gather(2**22 + 1)
