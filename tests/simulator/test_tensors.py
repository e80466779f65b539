import copy

import pytest
import torch
import torch.nn.functional as F
import torch_npu

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.rules import ContractError

PROGRAMS = {
    "arithmetic": lambda x, i: (x * 2 + 1).abs().sqrt() / 3,
    "half_with_scalar": lambda x, i: x.bfloat16()[0, 0] * 0.5,
    "int_with_scalar": lambda x, i: (i.int() + 1) // 2 % 3 << 1,
    "matmul": lambda x, i: F.linear(x, x, x[:, 0]) @ x,
    "views": lambda x, i: x.t().reshape(2, -1)[:, 1::2].contiguous().view(torch.int32),
    "softmax": lambda x, i: x.log_softmax(-1).logsumexp(0),
    "sort": lambda x, i: torch.stack(x.sort(-1, descending=True)),
    "topk": lambda x, i: x.topk(2).indices.cumsum(0),
    "lookup": lambda x, i: F.embedding(i, x) + x[i] + x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[None]) + x.argmax(),
    "scatter": lambda x, i: torch.zeros_like(x).scatter_add_(0, i[None], x[:1, :3]),
    "index_put": lambda x, i: x.index_put((i,), x[0]).index_fill(1, i, 2.0),
    "logic": lambda x, i: torch.where(torch.logical_and(x > 0, x < 1), x, -1.0),
    "mask": lambda x, i: x.masked_fill(x.isinf() | (x > 0), float("-inf")).nan_to_num(),
    "ranges": lambda x, i: torch.arange(3, device=x.device) + torch.full_like(i, 4),
    "triangle": lambda x, i: torch.tril_indices(3, 3, device=x.device),
    "join": lambda x, i: F.pad(torch.cat([x, x.repeat(2, 1)]), (1, 2)),
    "search": lambda x, i: torch.searchsorted(i.sort().values, i),
    "sized_repeat": lambda x, i: i.repeat_interleave(i, output_size=4),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "norm": lambda x, i: F.layer_norm(F.silu(x), (6,)) + F.rms_norm(x, (6,)),
    "attention": lambda x, i: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
    "convolution": lambda x, i: F.conv2d(x[None, None], x[None, None, :2, :2]),
    "complex": lambda x, i: torch.view_as_real(torch.polar(x.abs(), x).conj() * 2),
    "empty_out": lambda x, i: torch.add(x, 1, out=x.new_empty(0)),
    "no_elements": lambda x, i: x[:0].sum(0) + x[i[:0]].sum(),
}


def inputs():
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(0)), torch.tensor([3, 0, 1])


@pytest.mark.parametrize("name", PROGRAMS)
def test_operators_match_the_cpu_without_a_wait(name, counted):
    x, i = (tensor.npu() for tensor in inputs())
    with counted() as counts:
        result = PROGRAMS[name](x, i)
    assert result.device == torch.device("npu:0")
    assert "host_waits" not in counts
    torch.testing.assert_close(result.cpu(), PROGRAMS[name](*inputs()))


@pytest.mark.parametrize("name", PROGRAMS)
def test_operators_match_the_cpu_when_captured_on_poison(name):
    x, i = (torch.empty_like(tensor, device="npu") for tensor in inputs())
    graph = torch.npu.NPUGraph()
    with torch.inference_mode(), torch.npu.graph(graph):
        result = PROGRAMS[name](x, i)
    for target, source in zip((x, i), inputs(), strict=True):
        target.copy_(source)
    graph.replay()
    graph.replay()
    torch.testing.assert_close(result.cpu(), PROGRAMS[name](*inputs()))


def test_tensors_carry_their_device_index():
    x = torch.ones(2, device="npu:3")
    assert (x + 1).device == x[:1].device == torch.device("npu:3")
    assert x.to("npu:1").tolist() == [1, 1]
    with torch.npu.device(2):
        assert torch.ones(1).npu().device.index == torch.npu.current_device() == 2
    assert torch.accelerator.current_device_index() == 0


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(RuntimeError, match="There is no npu:100"):
        torch.empty(1, device="npu:100")
    with pytest.raises(ValueError, match="There is no npu:100"):
        torch.npu.set_device(100)


def test_modules_are_built_moved_and_copied():
    with torch.device("npu"):
        layer = torch.nn.Linear(3, 2)
    twin = copy.deepcopy(layer).cpu()
    x = torch.ones(1, 3)
    with torch.inference_mode():
        torch.testing.assert_close(layer(x.npu()).cpu(), twin(x))
    assert layer.weight.is_npu
    assert twin.to("npu").weight.is_npu


def test_kernels_stay_on_the_host_under_a_default_device():
    graph = torch.npu.NPUGraph()
    with torch.device("npu"):
        x = torch.ones(2, 16)
        with torch.npu.graph(graph):
            captured, _ = torch_npu.npu_rms_norm(x, x[0])
        graph.replay()
        assert torch.equal(captured, torch_npu.npu_rms_norm(x, x[0])[0])


def test_a_tensor_prints():
    assert repr(torch.tensor([0.5]).npu()) == "tensor([0.5000], device='npu:0')"


def test_resizing_keeps_the_contents():
    x = torch.arange(2, device="npu").resize_(3)
    x.untyped_storage().resize_(64)
    assert (x + 0).tolist() == [0, 1, -1]


def test_fresh_memory_is_poisoned():
    assert torch.empty(3, device="npu", dtype=torch.bfloat16).isnan().all()
    assert torch.empty(2, device="npu", dtype=torch.int32).tolist() == [-1, -1]
    assert torch.empty(2, pin_memory=True).isnan().all()


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.cat([x, torch.ones(2)]),
        lambda x: x + x.to("npu:1"),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.sum(x, 0, out=torch.ones(())),
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: x.uniform_(generator=torch.Generator()),
        lambda x: torch_npu.npu_rms_norm(x[None], torch.ones(2)),
    ],
)
def test_mixing_devices_fails(mix):
    with pytest.raises(ContractError, match="must be on the same device"):
        mix(torch.ones(2, device="npu"))


def test_a_host_scalar_mixes_with_device_tensors():
    assert (torch.ones(2, device="npu") * torch.tensor(3.0)).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (lambda x: x.double(), "no float64"),
        (lambda x: torch.ones(2, dtype=torch.float64).npu(), "no float64"),
        (lambda x: x.sum(dtype=torch.float64), "no float64"),
        (lambda x: x.view(torch.float64) + 1, "no float64"),
        (lambda x: x.to(torch.float8_e4m3fn), "no float8"),
    ],
)
def test_dtypes_that_the_chip_lacks_fail(make, rule):
    with pytest.raises(ContractError, match=rule):
        make(torch.ones(2, device="npu"))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.fmax(x, x),
        lambda x: x.copysign_(x),
        lambda x: x.mode(),
        lambda x: torch._assert_async(x[0]),
        lambda x: torch.nonzero_static(x, size=1),
        lambda x: torch.scatter_add(x, 0, x.long(), x, out=x.clone()),
    ],
)
def test_operators_without_an_npu_kernel_fail(call):
    with pytest.raises(ContractError, match=r"has no NPU kernel.*\(source: torch_npu/") as error:
        call(torch.ones(2, device="npu"))
    assert error.value.rule.startswith("aten::")


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x[i],
        lambda x, i: x.index_put_((i,), x[0].clone()),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.index_copy_(0, i, x[:1].clone()),
        lambda x, i: x.index_add_(0, i, x[:1].clone()),
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: x.scatter_(0, i[None], 1.0),
        lambda x, i: F.embedding(i, x),
    ],
)
def test_every_index_is_bounds_checked(call):
    with pytest.raises((IndexError, RuntimeError), match=r"out of (DATA )?(bounds|range)"):
        call(torch.ones(2, 2, device="npu"), torch.tensor([2]).npu())


def test_a_python_kernel_is_one_launch_on_host_tensors(counted):
    seen = []

    def kernel(x):
        seen.append((x.device.type, runtime.inside_launch()))
        return (x + 1) * x.sum().item()

    with torch.library._scoped_library("one_launch", "FRAGMENT") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", kernel, "CPU")
        x = torch.ones(2, device="npu")
        with counted() as counts:
            result = torch.ops.one_launch.scale(x)
    assert (counts, seen, result.tolist()) == ({"launches": 1}, [("cpu", True)], [4, 4])
    assert not runtime.inside_launch()


def test_generators_repeat_and_leave_the_cpu_alone():
    def draw(seed):
        generator = torch.Generator(device="npu").manual_seed(seed)
        return [torch.rand(4, device="npu", generator=generator).tolist() for _ in range(2)]

    assert draw(1) == draw(1) != draw(1 + 2**32)
    assert draw(1)[0] != draw(1)[1]
    torch.manual_seed(1)
    host_state, device_state = torch.get_rng_state(), torch.npu.get_rng_state()
    assert torch.rand(4, device="npu").tolist() == draw(1)[0]
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.npu.set_rng_state(device_state)
    assert torch.rand(4, device="npu").tolist() == draw(1)[0]
