"""What holds for every operator: the Meta kernel, tracing, and host or device arguments."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._pytree import tree_map_only

from tests.simulator.operators.legal_calls import LEGAL, MLA_DECODE
from tests.simulator.operators.support import FIA, assert_refused, moved, operator, run, zeros
from vllm_ascend_mtp.simulator import operators
from vllm_ascend_mtp.simulator.rules import ContractError


def metadata(results):
    return tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype, t.stride()), results)


def test_registering_again_changes_nothing():
    first = operator("npu_swiglu")
    assert operators.register()["npu_swiglu"] is first is torch.ops.npu.npu_swiglu


@pytest.mark.parametrize("name", LEGAL)
def test_meta_kernel_predicts_the_results(name):
    predicted = operator(name)(**moved(LEGAL[name], "meta"))
    assert metadata(predicted) == metadata(run(name, **LEGAL[name]))


@pytest.mark.parametrize("name", LEGAL)
def test_host_tensors_are_refused(name):
    with pytest.raises(ContractError, match="must be on the NPU"):
        operator(name)(**LEGAL[name])


def test_meta_kernel_checks_host_lengths():
    arguments = moved(MLA_DECODE | {"actual_seq_kvlen": [33, 1]}, "meta")
    with pytest.raises(ContractError, match="must cover 33 tokens"):
        operator(FIA)(**arguments)


@pytest.mark.parametrize("lengths", [torch.tensor([20, 5]), [torch.tensor(20), 5]])
def test_device_tensor_is_no_host_list(lengths):
    arguments = MLA_DECODE | {"actual_seq_kvlen": lengths}
    assert_refused(FIA, arguments, "actual_seq_kvlen must be a host list")
    with pytest.raises(ContractError, match="must be a host list"):
        operator(FIA).out(**moved(arguments | {"out": [zeros(2, 3, 4, 512), zeros(0)]}, "npu"))


def test_unsimulated_argument_passes_at_its_default():
    out, _ = run(FIA, **MLA_DECODE, pre_tokens=2**31 - 1, pse_shift=None)
    assert out.shape == (2, 3, 4, 512)


def test_dynamo_traces_attention_once_for_all_lengths():
    attention, arguments = operator(FIA), moved(MLA_DECODE, "meta")
    del arguments["actual_seq_kvlen"]
    counter = CompileCounter()

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def step(lengths):
        return attention(**arguments, actual_seq_kvlen=lengths)[0]

    assert [step(lengths).shape for lengths in ([20, 5], [6, 21])] == [(2, 3, 4, 512)] * 2
    assert counter.frame_count == 1
