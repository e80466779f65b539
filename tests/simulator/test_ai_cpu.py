"""Which calls count as AI CPU kernels, and which integer results are not promised."""

import pytest
import torch
import torch.nn.functional as F
import torchair

from vllm_ascend_mtp.simulator import Probe
from vllm_ascend_mtp.simulator.rules import ContractError

LONG, INT = torch.int64, torch.int32


def zeros(*shape, dtype=INT):
    return torch.zeros(shape, dtype=dtype, device="npu")


def ids(*shape):
    return zeros(*shape, dtype=LONG)


def flags(*shape):
    return zeros(*shape, dtype=torch.bool)


def kernels_of(program):
    before = Probe().ai_cpu_kernels(), Probe().counts()["ai_cpu_kernels"]
    program()
    kernels = Probe().ai_cpu_kernels() - before[0]
    assert kernels.total() == Probe().counts()["ai_cpu_kernels"] - before[1]
    return dict(kernels)


# A call that leaves the AI cores, and its nearest neighbour that does not.
NEIGHBOURS = {
    "masked_fill on torch.int64": (
        lambda: ids(4).masked_fill(flags(4), 1),
        lambda: torch.where(flags(4), 1, ids(4)),
    ),
    "cumsum on torch.int64": (lambda: flags(4).cumsum(0), lambda: flags(4).cumsum(0, dtype=INT)),
    "searchsorted on torch.int32": (
        lambda: torch.searchsorted(zeros(4), zeros(2)),
        lambda: (zeros(4) < zeros(2, 1)).sum(1),
    ),
    "sort on torch.int32": (lambda: zeros(4).sort(), lambda: zeros(4).float().sort()),
    "bitwise_not on torch.int32": (lambda: ~zeros(4), lambda: ~flags(4)),
    "lshift on torch.int32": (lambda: zeros(4) << 1, lambda: zeros(4) * 2),
    "constant_pad_nd on torch.int64": (
        lambda: F.pad(ids(4), (1, 0)),
        lambda: F.pad(zeros(4), (1, 0)),
    ),
    "copy from torch.uint8 to torch.bool": (
        lambda: zeros(4, dtype=torch.uint8).bool(),
        lambda: zeros(4).bool(),
    ),
    "copy into an unevenly strided view": (
        lambda: zeros(4, 4, 32)[:, :2, :31].copy_(zeros(1)),
        lambda: [
            view.copy_(zeros(1))
            for view in (zeros(4, 4, 33)[:, :2, :32], zeros(4, 4, 8)[..., 1], zeros(4, 3).T)
        ],
    ),
    "index with indices of unequal shapes": (
        lambda: zeros(4, 4)[ids(2, 1), ids(2, 3)],
        lambda: zeros(4, 4)[ids(2, 1).expand(2, 3), ids(2, 3)],
    ),
    "index with a slice after an index": (
        lambda: zeros(4, 4, 4)[ids(2), :, ids(2)],
        lambda: zeros(4, 4, 4)[:, ids(2), ids(2)],
    ),
    "index_put_impl beyond the size limits for torch.int64": (
        lambda: ids(4).index_put_((ids(101),), ids(101)),
        lambda: ids(4).index_put_((ids(100),), ids(100)),
    ),
    "index_add on torch.int64": (
        lambda: ids(4).index_add_(0, ids(2), ids(2)),
        lambda: zeros(4).index_add_(0, ids(2), zeros(2)),
    ),
    "scatter_add along a very long axis": (
        lambda: zeros(17 * 129280).scatter_add_(0, ids(2), zeros(2)),
        lambda: zeros(17, 129280).scatter_add_(1, ids(17, 2), zeros(17, 2)),
    ),
    "scatter on torch.bool": (
        lambda: flags(2, 8).scatter_(1, ids(2, 1), True),
        lambda: zeros(2, 8, dtype=torch.int8).scatter_(1, ids(2, 1), 1),
    ),
    "gather of many elements from a large tensor": (
        lambda: ids(2, 200_000).gather(1, ids(2, 1001)),
        lambda: zeros(2, 400_000).gather(1, ids(2, 1001)),
    ),
    "atan2, which is not in the table": (
        lambda: zeros(4).atan2(zeros(4)),
        lambda: zeros(4).cos(),
    ),
}


@pytest.mark.parametrize("kernel", NEIGHBOURS)
def test_the_choice_of_core(kernel):
    slow, fast = NEIGHBOURS[kernel]
    assert kernels_of(slow) == {kernel: 1}
    assert kernels_of(fast) == {}


def test_each_replay_counts_what_its_graph_holds():
    x, graph = ids(4), torch.npu.NPUGraph()

    def capture():
        with torch.npu.graph(graph):
            x.cumsum(0).cumsum(0).add(1)

    assert kernels_of(capture) == {}
    assert kernels_of(lambda: [graph.replay() for _ in range(3)]) == {"cumsum on torch.int64": 6}


def test_a_torchair_graph_counts_too():
    x = ids(4)
    compiled = torch.compile(lambda x: x.cumsum(0), backend=torchair.get_npu_backend())
    assert kernels_of(lambda: [compiled(x) for _ in range(2)]) == {"cumsum on torch.int64": 2}


@pytest.mark.parametrize(
    "program",
    [lambda: zeros(2, 2).max(1), lambda: zeros(2, dtype=torch.uint8).masked_fill(flags(2), 1)],
)
def test_a_dtype_that_cann_does_not_take_is_refused_every_time(program):
    for _ in range(2):
        with pytest.raises(ContractError, match="does not take"):
            program()


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(
    ("program", "largest"),
    [
        (lambda x: x % 7, 2**24),
        (lambda x: x.int() // 7, 2**24),
        (lambda x: x.clone().mul_(-4), 2**29 - 1),
        (lambda x: x.int(), 2**31 - 1),
    ],
)
def test_only_promised_integers_are_exact(program, largest, captured):
    host = torch.tensor([largest, largest + 1])
    x, graph = host.npu(), torch.npu.NPUGraph()
    if captured:
        with torch.npu.graph(graph):
            result = program(x)
        graph.replay()
    else:
        result = program(x)
    assert result.tolist() == [program(host)[0], torch.iinfo(result.dtype).max]


def test_a_large_number_is_added_exactly_only_as_a_tensor():
    large = 2**24 + 1
    assert (ids(1) + large).item() != large
    assert (ids(1) + torch.tensor([large]).npu()).item() == large


def test_shapes_alone_are_enough(run_python):
    result = run_python("""
        import torch
        from vllm_ascend_mtp import simulator
        from vllm_ascend_mtp.simulator import shapes

        simulator.install()
        shapes.keep_shapes_only(1 << 40)
        x, graph = torch.empty(1 << 20, dtype=torch.int64, device="npu"), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            x.cumsum(0)
        graph.replay()
        x.cumsum(0)
        print(simulator.Probe().counts()["ai_cpu_kernels"])
    """)
    assert result.stdout.split() == ["2"], result.stderr
