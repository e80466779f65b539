"""The doctor launches every vendor operator that the serving code names."""

import sys
from pathlib import Path

import pytest

from tests.harness.preloaded import Preloaded
from tests.harness.server import ENVIRONMENT, ROOT
from tests.kernel_check.faults import operators_that_serve
from vllm_ascend_mtp.tools.doctor.pair import RANKS


@pytest.mark.slow
@pytest.mark.simulated
def test_every_operator_that_the_plugin_calls_is_launched_by_a_case(tmp_path):
    log = tmp_path / "log"
    ranks = [
        Preloaded("tests.doctor.test_coverage", [tmp_path, rank], ENVIRONMENT, ROOT, log, log)
        for rank in range(RANKS)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * RANKS, log.read_text()
    finally:
        for rank in ranks:
            rank.kill()
    launched = {name for file in tmp_path.glob("*.names") for name in file.read_text().split()}
    assert len(operators_that_serve()) > 20
    assert operators_that_serve() - launched == set()


def record_launches(folder, rank):
    """Both ranks run the cases for two, and each runs half of the others."""
    from dataclasses import replace

    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from vllm_ascend_mtp.tools.doctor.cases import CASES, PAIR_CASES
    from vllm_ascend_mtp.tools.doctor.trial import try_case

    names = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            names.add(operator.overloadpacket.__name__)
            return operator(*arguments, **options or {})

    torch.npu.set_device(rank)
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("hccl", store, rank=rank, world_size=RANKS)
    for case in PAIR_CASES + CASES[rank::RANKS]:
        with Recorder():
            result = try_case(replace(case, graphs=()))
        assert result.status == "ok", result
    (folder / f"{rank}.names").write_text(" ".join(names))


if __name__ == "__main__":
    record_launches(Path(sys.argv[1]), int(sys.argv[2]))
