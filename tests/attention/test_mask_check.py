"""The start-up test of masked attention, and the switch to exact lengths."""

import pytest
import torch
import torch_npu
from vllm.engine.arg_utils import EngineArgs

from tests.attention import faulty_devices
from tests.harness.server import ROOT, Server, mtp
from tests.harness.trial import CHUNKED, mixed_jobs, run_trial
from vllm_ascend_mtp.kernel_check.mask import local_fault

pytestmark = pytest.mark.simulated


@pytest.fixture(scope="module")
def config(demo_model):
    speculation = {"method": "mtp", "num_speculative_tokens": 3}
    return EngineArgs(str(demo_model), speculative_config=speculation).create_engine_config()


def test_a_sound_device_passes(config):
    assert local_fault(config, torch.device("npu", 0)) is None


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (faulty_devices.ignore, "the result for 1 x 1 queries is off"),
        (faulty_devices.ignore_past_key_512, "the result for 1 x 1 queries is off"),
        (lambda mask: mask[:1], "the result for 3 x 1 queries is off"),
        (lambda mask: mask | True, "off by nan"),
        (faulty_devices.reject_for_several_queries, "the operator failed on 1 x 4 queries: call"),
    ],
)
def test_each_way_of_mishandling_the_mask_is_found(config, monkeypatch, fault, report):
    monkeypatch.setattr(torch_npu, faulty_devices.NAME, faulty_devices.faulty_attention(fault))
    assert report in local_fault(config, torch.device("npu", 0))


@pytest.mark.parametrize(
    ("worker", "ranks", "cause"),
    [("IgnoringWorker", 2, "on rank 1, the result"), ("RejectingWorker", 1, "the operator failed")],
)
def test_all_ranks_switch_to_exact_lengths_and_serve(demo_model, judge, worker, ranks, cause):
    flags = (
        *("--worker-cls", f"{faulty_devices.__name__}.{worker}", "--tensor-parallel-size", ranks),
        *("--compilation-config", '{"decode_cudagraph_capture_request_sizes": [7]}'),
    )
    environment = {"PYTHONPATH": str(ROOT), "PLANTED_FAULT": ""}
    with Server(demo_model, *mtp(3), *CHUNKED, *flags, observed=False, env=environment) as server:
        assert 'all ranks switch to lengths: "exact"' in server.log
        assert cause in server.log
        assert server.ask_every_rank("lengths") == ["exact"] * ranks
        run_trial(server, judge, 3, mixed_jobs(3, ordinary=0)).check()
        assert server.ask_every_rank("step_ledger")[0]["eager_decode_steps"] == 0
