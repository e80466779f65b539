"""The order of the checks. Each stage needs the one before it to have passed."""

from collections.abc import Iterator
from pathlib import Path

from vllm_ascend_mtp.tools.doctor import machine, pair
from vllm_ascend_mtp.tools.doctor.report import Result, is_healthy


def examine(only: str, torchair: bool, times: Path | None = None) -> Iterator[Result]:
    """`only` keeps the operator checks that have it in their name. `times` asks for timing."""
    for stage in (machine.check_software, machine.check_device):
        results = list(stage())
        yield from results
        if not is_healthy(results):
            yield Result("operators", "skipped", "fix the failures above first")
            return
    if times is None:
        yield from _check_operators(only, torchair)
    else:
        from vllm_ascend_mtp.tools.doctor.times import time_kernels

        yield from time_kernels(only, times)


def _check_operators(only: str, torchair: bool) -> Iterator[Result]:
    import torch_npu

    from vllm_ascend_mtp.tools.doctor import capacity
    from vllm_ascend_mtp.tools.doctor.cases import CASES, PAIR_CASES
    from vllm_ascend_mtp.tools.doctor.trial import try_case

    def wanted(name: str) -> bool:
        return only.lower() in name.lower()

    alone = [case for case in CASES if wanted(case.name)]
    paired = [case.name for case in PAIR_CASES if wanted(case.name)]
    if not (alone or paired or wanted(capacity.NAME)):
        remedy = "Give --only a part of a name that a full run prints."
        yield Result("operators", "failed", f"no check has {only!r} in its name", remedy)
    yield from (try_case(case, "torchair" if torchair else "acl") for case in alone)
    if wanted(capacity.NAME):
        yield capacity.check_capacity()
    if torch_npu.npu.device_count() < pair.RANKS:
        yield from (Result(name, "skipped", "needs two NPUs") for name in paired)
    elif paired:
        yield from pair.check_pair(paired)
