"""The cost table, against times that others measured, and against what must hold of any price."""

import pytest
import torch
import torch_npu

from tests.kernel_check.faults import operators_that_serve
from vllm_ascend_mtp.quantization.formats import to_nz
from vllm_ascend_mtp.simulator.clock.entry import MEMORY_GBPS
from vllm_ascend_mtp.simulator.clock.forms import Work
from vllm_ascend_mtp.simulator.clock.npu_kernels import RULES
from vllm_ascend_mtp.simulator.clock.pricing import Pricer, chip_of
from vllm_ascend_mtp.simulator.clock.table import cost_table
from vllm_ascend_mtp.simulator.shapes import observed_by

pytestmark = pytest.mark.simulated


def kernels(program, **options):
    pricer, seen = Pricer("A3", **options), []
    with observed_by(lambda *call: seen.extend(pricer(*call))):
        program()
    return seen


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device="npu")


def int8_product(rows, inner, columns):
    weight = to_nz(zeros(inner, columns, dtype=torch.int8))
    operands = zeros(rows, inner, dtype=torch.int8), weight, zeros(columns, dtype=torch.float32)
    return lambda: torch_npu.npu_quant_matmul(*operands, output_dtype=torch.bfloat16)


def on(function, *shapes):
    operands = [zeros(*shape) for shape in shapes]
    return lambda: function(*operands)


@pytest.mark.parametrize(
    ("make", "measured"),
    [
        (lambda: int8_product(4, 1536, 3072), 15.8),
        (lambda: int8_product(4, 7168, 4608), 34.0),
        (lambda: on(torch.nn.functional.linear, (4, 7168), (256, 7168)), 10.9),
        (lambda: on(torch_npu.npu_add_rms_norm, (256, 7168), (256, 7168), (7168,)), 24.0),
        (lambda: on(torch_npu.npu_dynamic_quant, (256, 7168)), 23.6),
        (lambda: on(torch_npu.npu_swiglu, (256, 4096)), 17.0),
        (lambda: on(torch.add, (256, 7168), (256, 7168)), 12.1),
    ],
)
def test_a_real_call_costs_what_msmodeling_measured_on_an_a3(make, measured):
    """The fit reads shapes from text, so this shows that a call's own tensors give the same."""
    (kernel,) = kernels(make())
    assert kernel.measured
    assert kernel.microseconds == pytest.approx(measured, rel=0.25)


def test_hidden_kernels_are_priced_too():
    x, counts = zeros(8, 256), zeros(8, dtype=torch.int64)
    assert [each.entry for each in kernels(lambda: x.T.exp())] == ["transpose", "arithmetic"]
    padding = kernels(lambda: torch.nn.functional.pad(x, (0, 0, 0, 8)))
    assert [each.entry for each in padding] == ["pad", "memset"]
    assert [each.demands.get("ai_cpu") for each in kernels(lambda: counts.cumsum(0))] == [1]
    assert kernels(lambda: x.view(-1)[3:]) == []


def test_a_scatter_pays_for_each_index_and_not_for_the_shape_of_its_slice():
    index = torch.arange(256).to("npu")

    def price(*shape):
        target, source = zeros(*shape), zeros(*shape)
        return kernels(lambda: target.index_copy_(0, index, source))[0].microseconds

    assert price(256, 128, 1) == price(256, 128) < 25


def test_a_kernel_without_a_measurement_says_so_and_costs_more():
    x = zeros(64, 4096)
    (known,), (unknown,) = kernels(x.sin), kernels(x.tan)
    assert (known.measured, unknown.measured, unknown.entry) == (True, False, "unknown")
    assert unknown.microseconds > 2 * known.microseconds
    assert unknown.error > 2 * known.error


def test_skew_sends_more_rows_to_this_ranks_experts():
    tokens, experts = zeros(2048, 256), zeros(4, 256, 256)
    ids = (torch.arange(4096).view(-1, 2) % 16).int().to("npu")

    def layer():
        rows, _, counts, _ = torch_npu.npu_moe_init_routing_v2(
            tokens,
            ids,
            active_num=4096,
            expert_num=16,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[0, 4],
        )
        options = {"split_item": 2, "group_type": 0, "group_list_type": 1}
        torch_npu.npu_grouped_matmul([rows], [experts], group_list=counts, **options)

    def products(skew):
        pricer = Pricer("A3", skew=skew)
        with observed_by(pricer):
            layer()
        return pricer.meter.half_flops / (2 * 256 * 256)

    assert [products(skew) for skew in (1, 1.5, 100)] == [1024, 1536, 4096]


@pytest.mark.parametrize("chip", ["A2", "A3"])
def test_every_entry_has_a_source_and_never_outruns_memory_or_shrinks(chip):
    for name, entry in cost_table(chip).entries.items():
        assert entry.source, name
        assert 0 < entry.error < 1, name
        works = [Work(n * 16384, n * 1e7, n, 4096, 8, n * 8192) for n in (1, 7, 64, 999, 65536)]
        times = [entry.microseconds(work) for work in works]
        assert times == sorted(times), name
        assert times[-1] >= works[-1].bytes / MEMORY_GBPS / 1e3, name


def test_every_operator_that_serves_has_a_rule():
    names = {name.removeprefix("npu_") for name in operators_that_serve()}
    assert names - RULES.keys() <= {"scatter_nd_update_"}  # Priced as ATen's scatters are.


def test_another_chip_is_refused():
    with pytest.raises(ValueError, match=r"knows A2 .* not Ascend310P3"):
        chip_of("Ascend310P3")
