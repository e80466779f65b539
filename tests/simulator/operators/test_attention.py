"""Fused infer attention against softmax(q.k) @ v, request by request, in float64."""

import re
from itertools import accumulate

import pytest
import torch

from tests.harness.memory import memory_baseline
from tests.simulator.operators.legal_calls import GQA_DECODE, MLA_DECODE, PREFILL, TEMPLATE
from tests.simulator.operators.support import (
    FIA,
    assert_rounds_to,
    moved,
    operator,
    rand,
    run,
    zeros,
)
from vllm_ascend_mtp.simulator.rules import ContractError

SCALE = 0.07


def laid_out(requests, layout, padding=0.0):
    """Per-request `[tokens, N, D]` tensors as one tensor in `layout`."""
    if "T" in layout:
        whole, axes = torch.cat(requests), "TND"
    else:
        whole, axes = torch.nn.utils.rnn.pad_sequence(requests, True, padding), "BSND"
    if layout == "BSH":
        return whole.flatten(2)
    return whole.permute([axes.index(axis) for axis in layout]).contiguous()


class Batch:
    """Random requests, their arguments in any layout, and what they should give."""

    def __init__(self, queries, keys, heads, kv_heads, dim, value_dim=None, rope=False):
        self.queries, self.keys, self.heads, self.kv_heads = queries, keys, heads, kv_heads
        self.q = {"query": [rand(n, heads, dim) for n in queries]}
        self.kv = {
            "key": [rand(n, kv_heads, dim) for n in keys],
            "value": [rand(n, kv_heads, value_dim or dim) for n in keys],
        }
        if rope:
            self.q["query_rope"] = [rand(n, heads, 64) for n in queries]
            self.kv["key_rope"] = [rand(n, kv_heads, 64) for n in keys]

    def arguments(self, layout, block_size=0, cache_layout="BSH"):
        source = layout.partition("_")[0]
        packed = "T" in source
        arguments = {name: laid_out(rows, source) for name, rows in self.q.items()}
        if block_size:
            arguments |= self.paged(block_size, cache_layout)
        else:
            arguments |= {name: laid_out(rows, source, torch.nan) for name, rows in self.kv.items()}
        cumulative_keys = packed and not block_size
        return arguments | {
            "actual_seq_qlen": list(accumulate(self.queries)) if packed else self.queries,
            "actual_seq_kvlen": list(accumulate(self.keys)) if cumulative_keys else self.keys,
            "num_query_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "softmax_scale": SCALE,
            "input_layout": layout,
            "return_softmax_lse": True,
        }

    def paged(self, size, layout):
        """Shuffled blocks; what lies past a length is NaN in the cache and stray in the table."""
        counts = [-(-length // size) for length in self.keys]
        ids = torch.randperm(sum(counts)).split(counts)
        table = torch.nn.utils.rnn.pad_sequence(ids, True, 10**6).int()
        arguments = {"block_table": table, "block_size": size}
        for name, requests in self.kv.items():
            cache = zeros(sum(counts), size, *requests[0].shape[1:]).fill_(torch.nan)
            for blocks, rows in zip(ids, requests, strict=True):
                positions = torch.arange(len(rows))
                cache[blocks[positions // size], positions % size] = rows
            arguments[name] = laid_out(list(cache), layout)
        return arguments

    def expected(self, request, hidden):
        def joined(tensors, *names):
            parts = [tensors[name][request] for name in names if name in tensors]
            rows = torch.cat(parts, -1).double()
            return rows.repeat_interleave(self.heads // rows.shape[1], 1)

        q, k = joined(self.q, "query", "query_rope"), joined(self.kv, "key", "key_rope")
        scores = SCALE * torch.einsum("qnd,knd->nqk", q, k)
        i, j = torch.arange(len(q))[:, None], torch.arange(len(k))[None]
        scores = scores.masked_fill(hidden(request, i, j), -torch.inf)
        out = torch.einsum("nqk,knd->qnd", scores.softmax(-1), joined(self.kv, "value"))
        return out, scores.logsumexp(-1).T[..., None]

    def check(self, arguments, hidden):
        outs, lses = zip(*(self.expected(r, hidden) for r in range(len(self.keys))), strict=True)
        layout = arguments["input_layout"].rpartition("_")[2]
        wanted = (
            laid_out(outs, layout, torch.nan),
            laid_out(lses, "TND" if "T" in layout else "BNSD", torch.nan),
        )
        for actual, exact in zip(run(FIA, **arguments), wanted, strict=True):
            assert torch.equal(actual.isnan(), exact.isnan())
            assert_rounds_to(actual.nan_to_num(), exact.nan_to_num())

    def check_unmasked(self, arguments):
        self.check(arguments, lambda request, i, j: j < 0)

    def check_causal(self, arguments):
        self.check(
            arguments | {"sparse_mode": 3, "atten_mask": TEMPLATE},
            lambda request, i, j: j > self.keys[request] - self.queries[request] + i,
        )

    def check_masked(self, arguments, width, mode=0):
        mask = torch.rand(len(self.keys), 1, max(self.queries), width) < 0.5
        mask[..., 0] = False
        self.check(
            arguments | {"sparse_mode": mode, "atten_mask": mask},
            lambda request, i, j: mask[request, 0, i, j],
        )


def absorbed(queries, keys):
    return Batch(queries, keys, 4, 1, 512, rope=True)


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"])
def test_absorbed_decode(layout, queries):
    batch = absorbed([queries] * 3, [40, 7, 16])
    batch.check_masked(batch.arguments(layout, 16), width=48)
    batch.check_causal(batch.arguments(layout, 16))


@pytest.mark.parametrize("layout", ["TND", "TND_NTD"])
def test_absorbed_packed_decode(layout):
    batch = absorbed([16, 0, 1], [40, 7, 16])
    batch.check_causal(batch.arguments(layout, 16, "BNSD"))


def test_latent_cache_serves_as_key_and_value():
    batch = absorbed([2, 2], [40, 7])
    batch.kv["value"] = batch.kv["key"]
    separate = batch.arguments("BSND", 16)
    shared = moved(separate, "npu")
    shared["value"] = shared["key"]
    assert torch.equal(operator(FIA)(**shared)[0].cpu(), run(FIA, **separate)[0])


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    ("layout", "cache", "block_size"),
    [("BSND", "BSH", 128), ("BSND", "BSH", 48), ("BNSD", "BNSD", 128)],
)
def test_gqa_decode_applies_its_mask(layout, cache, block_size, dim, queries):
    batch = Batch([queries] * 2, [130, 9], 6, 2, dim)
    batch.check_masked(batch.arguments(layout, block_size, cache), width=256)


@pytest.mark.parametrize("layout", ["TND", "NTD", "NTD_TND"])
@pytest.mark.parametrize("sizes", [{"dim": 128, "rope": True}, {"dim": 192, "value_dim": 128}])
def test_mla_prefill(layout, sizes):
    batch = Batch([5, 1, 9], [5, 4, 20], 2, 2, **sizes)
    batch.check_causal(batch.arguments(layout))
    batch.check_unmasked(batch.arguments(layout))


@pytest.mark.parametrize("cache", ["BSH", "BNSD"])
def test_paged_gqa_prefill_longer_than_a_tile(cache):
    batch = Batch([530, 3], [570, 3], 4, 2, 128)
    batch.check_causal(batch.arguments("TND", 32, cache))


@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND"])
def test_padded_batches_leave_spare_rows_undefined(layout):
    batch = Batch([300, 2], [310, 9], 4, 2, 32)
    arguments = batch.arguments(layout)
    batch.check_masked(arguments, width=310, mode=1)
    batch.check_causal(arguments)
    batch.check(arguments | {"sparse_mode": 2, "atten_mask": TEMPLATE}, lambda _, i, j: j > i)


def test_lengths_default_to_the_shapes_and_one_length_serves_all():
    batch = Batch([3, 3], [8, 8], 2, 2, 16)
    arguments = batch.arguments("BSND")
    batch.check_unmasked(arguments | {"actual_seq_qlen": None, "actual_seq_kvlen": None})
    batch.check_unmasked(arguments | {"actual_seq_qlen": [3], "actual_seq_kvlen": [8, 8, 99]})


@pytest.mark.parametrize("shape", [(1, 3, 8), (1, 1, 3, 8)])
def test_one_integer_mask_serves_all_requests(shape):
    batch = Batch([3, 3], [8, 8], 2, 2, 16)
    mask = zeros(*shape, dtype=torch.int8)
    mask[..., 2] = -7
    batch.check(batch.arguments("BSND") | {"atten_mask": mask}, lambda _, i, j: j == 2)


@pytest.mark.parametrize(
    ("latent", "name", "poison", "hidden", "outcome"),
    [
        (True, "value", torch.nan, True, "zeros"),
        (True, "value", torch.inf, True, "zeros"),
        (True, "key_rope", torch.nan, True, "unharmed"),
        (True, "key", torch.nan, False, "NaN"),
        (False, "value", torch.nan, True, "NaN"),
        (False, "value", torch.inf, True, "NaN"),
        (False, "key", torch.nan, True, "unharmed"),
        (False, "key", torch.nan, False, "NaN"),
    ],
)
def test_what_poison_in_one_slot_does(latent, name, poison, hidden, outcome):
    batch = absorbed([2, 2], [10, 10]) if latent else Batch([2, 2], [10, 10], 4, 2, 128)
    mask = zeros(2, 1, 2, 16, dtype=torch.bool)
    mask[..., 9] = hidden
    wanted, _ = run(FIA, **batch.arguments("BSND", 16), atten_mask=mask)
    if outcome != "unharmed":
        wanted[0] = 0 if outcome == "zeros" else torch.nan
    batch.kv[name][0][9] = poison
    out, _ = run(FIA, **batch.arguments("BSND", 16), atten_mask=mask)
    torch.testing.assert_close(out, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rope", [False, True])
def test_only_the_plain_packed_kernel_lets_a_hidden_key_through(rope):
    batch = Batch([3], [3], 2, 2, 128, rope=rope)
    batch.kv["key"][0][2] = torch.nan
    out, _ = run(FIA, **batch.arguments("TND"), sparse_mode=3, atten_mask=TEMPLATE)
    assert out.isnan().all(-1).all(-1).tolist() == [not rope, not rope, True]


def test_rows_that_see_nothing():
    mask = zeros(2, 1, 2, 16, dtype=torch.bool)
    mask[:, 0, 1] = True
    out, lse = run(FIA, **absorbed([2, 2], [10, 0]).arguments("BSND", 16), atten_mask=mask)
    assert out[0, 0].isfinite().all()
    assert lse[0, :, 0].isfinite().all()
    assert out[0, 1].isnan().all()
    assert lse[0, :, 1].isnan().all()
    assert (out[1] == 0).all()
    assert (lse[1] == torch.inf).all()


def test_causal_rows_ahead_of_all_keys_are_undefined():
    batch = Batch([4], [2], 2, 2, 128)
    out, _ = run(FIA, **batch.arguments("TND"), sparse_mode=3, atten_mask=TEMPLATE)
    assert out.isnan().all(-1).all(-1).tolist() == [True, True, False, False]


def test_causal_template_is_checked_again_once_trusted():
    arguments = moved(PREFILL, "npu")
    operator(FIA)(**arguments)
    arguments["atten_mask"][1, :2].fill_(True)
    with pytest.raises(ContractError, match=r"differs at \[1, 0\]"):
        operator(FIA)(**arguments)


def test_out_form_fills_its_buffers_with_a_workspace_sized_for_other_lengths():
    arguments = absorbed([2, 2], [40, 7]).arguments("BSND_NBSD", 16)
    wanted = run(FIA, **arguments)
    arguments = moved(arguments, "npu")
    workspace = operator(f"_{FIA}_get_max_workspace")(**arguments | {"actual_seq_kvlen": [1, 1]})
    buffers = moved([torch.zeros_like(tensor) for tensor in wanted], "npu")
    returned = operator(FIA).out(**arguments, workspace=workspace, out=buffers)
    torch.testing.assert_close(moved(buffers, "cpu"), wanted, rtol=0, atol=0)
    torch.testing.assert_close(moved(returned, "cpu"), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"workspace": zeros(64, dtype=torch.uint8)}, "workspace must hold"),
        ({"out": [zeros(2, 3, 4, 512)]}, "out must be [output, lse]"),
        ({"out": [zeros(4, 2, 3, 512), zeros(0)]}, "out[0] must have shape"),
        ({"return_softmax_lse": True}, "out[1] must have dtype"),
    ],
)
def test_out_form_rules(change, message):
    arguments = MLA_DECODE | {"out": [zeros(2, 3, 4, 512), zeros(1)]} | change
    with pytest.raises(ContractError, match=re.escape(message)):
        operator(FIA).out(**moved(arguments, "npu"))


def peak_of(work):
    before = memory_baseline()
    work()
    return torch.npu.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("arguments", "needed"),
    [
        (MLA_DECODE, 130_908_160),
        (GQA_DECODE | {"query": zeros(2, 3, 2, 128), "num_query_heads": 2}, 131_596_288),
    ],
)
def test_the_workspace_query_gives_twice_what_the_tiling_asks(arguments, needed):
    arguments = moved(arguments | {"num_key_value_heads": 1}, "npu")
    query = operator(f"_{FIA}_get_max_workspace")
    assert query(**arguments).nbytes == 2 * needed
    assert peak_of(lambda: query(**arguments)) == 2 * needed


@pytest.mark.parametrize(("arguments", "megabytes"), [(MLA_DECODE, 48), (PREFILL, 92)])
def test_an_eager_call_takes_a_workspace_and_gives_it_back(arguments, megabytes):
    arguments = moved(arguments, "npu")
    before = memory_baseline()
    assert peak_of(lambda: operator(FIA)(**arguments)) // 10**6 == megabytes
    assert torch.npu.memory_allocated() == before
