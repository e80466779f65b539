"""Dispatch and combine, between processes on loopback."""

import contextlib
import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.vendor_tests.checkouts import custom_op_test, suite_of
from conformance.vendor_tests.goldens.case import assert_near, assert_same, bf16, golden, simulate

_DISPATCH, _COMBINE = "npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"
_PATIENCE_S = 120

Layout = tuple[str, int, int, int]


def _on_ranks(ranks: int, experts: int, work: Callable[[int, Layout], Any]) -> list[Any]:
    """Each rank is a fork, which inherits a planted error. Gloo must not have started here."""
    forks = multiprocessing.get_context("fork")
    answers = forks.Queue()

    def run(rank: int) -> None:
        try:
            store = dist.FileStore(f"{folder}/store", ranks)
            dist.init_process_group("hccl", store=store, rank=rank, world_size=ranks)
            name = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
            result = work(rank, (name, ranks, rank, experts))
        except Exception as error:
            result = error
        answers.put(pickle.dumps((rank, result)))  # The queue's own way would share memory.
        time.sleep(_PATIENCE_S)  # Until it is ended, so that no peer finds it gone.

    results = [None] * ranks
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for rank in range(ranks):
            process = forks.Process(target=run, args=(rank,))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        for _ in range(ranks):
            rank, result = pickle.loads(answers.get(timeout=_PATIENCE_S))
            if isinstance(result, Exception):
                raise result
            results[rank] = result
    return results


def _dispatch(x: Tensor, ids: Tensor, weights: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    return simulate(_DISPATCH, x, ids, *layout, expert_scales=weights, expert_token_nums_type=1)


@golden(_DISPATCH, custom_op_test("moe_distribute_dispatchA2"))
def dispatch(vendor: ModuleType) -> None:
    ranks, tokens, choices, experts = 4, 5, 3, 12
    x = bf16(ranks, tokens, 256)
    weights, ids = torch.rand(ranks, tokens, experts).topk(choices)
    inputs = x.flatten(0, 1), ids.flatten(0, 1).int(), None, False, choices, 0
    (rows, _, _, ends, *_), totals = suite_of(vendor).gen_dispatch_golden(
        *inputs, ranks * tokens, ranks, tokens, experts, experts // ranks
    )
    results = _on_ranks(ranks, experts, lambda r, at: _dispatch(x[r], ids[r].int(), weights[r], at))
    for rank, arrived in enumerate(rows.tensor_split(totals[:-1].tolist())):
        assert_same(results[rank][0][: len(arrived)], arrived)
        assert_same(results[rank][3].cumsum(0), ends[rank])


class _Prepared(Exception):
    """Carries what the vendor's test would hand to its processes."""


@golden(_COMBINE, custom_op_test("moe_distribute_combineA2"))
def combine(vendor: ModuleType) -> None:
    """The vendor's test makes the inputs and the result. Our dispatch makes the opaque inputs."""
    suite, prepared = suite_of(vendor), []

    def stop(function: Any, set_up: Any, inputs: list[Any], **options: Any) -> None:
        prepared.extend(inputs)
        raise _Prepared

    suite._test_multiprocess = stop
    with contextlib.suppress(_Prepared):
        suite.test_npu_moe_distribute_combine_v2()
    expected, rows, ids, _, _, _, weights, ranks, experts, *_ = prepared

    def work(rank: int, layout: Layout) -> Tensor:
        x = rows[rank].new_zeros(expected[rank].shape)
        _, _, assist, _, sent, _, row_scales = _dispatch(x, ids[rank], weights[rank], layout)
        inputs = rows[rank], ids[rank], assist, sent, weights[rank]
        return simulate(_COMBINE, *inputs, *layout, expand_scales=row_scales)

    assert_near(torch.stack(_on_ranks(ranks, experts, work)), expected)
