"""Runs the cases that take two NPUs, each in a process of its own."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from vllm_ascend_mtp.tools.doctor.report import Result

RANKS = 2
_TIMEOUT_S = 600
_REMEDY = "Check the links between the NPUs with `hccn_tool`, and any HCCL_* variables."


def check_pair(names: list[str]) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", __name__, scratch]
        ranks = [subprocess.Popen([*command, str(rank), *names]) for rank in range(RANKS)]
        try:
            problem = _wait(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        reported = [
            Result(**json.loads(line))
            for file in Path(scratch).glob("*.jsonl")
            for line in file.read_text().splitlines()
        ]
    return [_verdict(name, reported, problem) for name in names]


def _wait(ranks: list[subprocess.Popen[bytes]]) -> str:
    """Returns why a result may be missing. It stops at a failure, since the peer would hang."""
    deadline = time.monotonic() + _TIMEOUT_S
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in ranks]
        if any(statuses) or None not in statuses:
            return "a rank stopped before this check"
        time.sleep(0.1)
    return f"no answer in {_TIMEOUT_S} s"


def _verdict(name: str, reported: list[Result], problem: str) -> Result:
    results = [result for result in reported if result.name == name]
    for result in results:
        if result.status == "failed":
            return result
    return results[0] if len(results) == RANKS else Result(name, "failed", problem, _REMEDY)


def _run_rank(scratch: Path, rank: int, names: list[str]) -> int:
    import vllm_ascend_mtp

    vllm_ascend_mtp.register()

    import torch
    import torch_npu

    from vllm_ascend_mtp.tools.doctor.cases import PAIR_CASES
    from vllm_ascend_mtp.tools.doctor.trial import try_case

    torch_npu.npu.set_device(rank)
    store = (scratch / "store").as_uri()
    torch.distributed.init_process_group("hccl", store, rank=rank, world_size=RANKS)
    for case in PAIR_CASES:
        if case.name in names:
            result = try_case(case)
            with (scratch / f"{rank}.jsonl").open("a") as file:
                print(json.dumps(asdict(result)), file=file)
            if result.status == "failed":
                return 1  # The ranks are no longer in step.
    torch.distributed.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(_run_rank(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
