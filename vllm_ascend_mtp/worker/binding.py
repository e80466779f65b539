"""Gives a worker CPUs of its own, so that no other rank's threads delay its launches."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch_npu
from vllm.logger import init_logger
from vllm.utils.math_utils import round_up

from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.moe.exchange import is_a3

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger("vllm.ascend_mtp")

DEVICES, NODES, THREADS = Path("/dev"), Path("/sys/devices/system/node"), Path("/proc/self/task")
BUSY_THREADS = "acl_thread", "release_thread"
"""torch-npu's names for the threads that launch its queued operators and free their arguments."""


def bind_worker(config: VllmConfig, device: int) -> str:
    """Returns a description for the log.

    Call it after warm-up, when the runtime's threads exist.
    """
    if not Settings.of(config).enable_cpu_binding:
        return "not bound: enable_cpu_binding is off"
    if os.getenv("CPU_AFFINITY_CONF", "").strip() not in ("", "0"):
        return "left to torch-npu, since CPU_AFFINITY_CONF is set"
    if config.parallel_config.numa_bind:
        return "left to --numa-bind"
    try:
        cpus = _cpus_for(device)
        bind_threads(
            cpus[: -len(BUSY_THREADS)], dict(zip(BUSY_THREADS[::-1], cpus[::-1], strict=False))
        )
    except (OSError, LookupError) as error:
        logger.warning("This worker is not bound to CPUs of its own: %s.", error)
        return f"not bound: {error}"
    return f"bound to {_as_ranges(cpus)}"


def bind_threads(common: Iterable[int], own: Mapping[str, int]) -> None:
    """Binds this process's threads. A later thread inherits the CPUs of the one that starts it."""
    for thread in THREADS.iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # It has ended meanwhile.
            name = (thread / "comm").read_text().strip()
            os.sched_setaffinity(int(thread.name), [own[name]] if name in own else common)


def _cpus_for(device: int) -> list[int]:
    """Chooses by the NPU's number in the machine, so that separate servers never share a CPU."""
    present = sorted(int(file.name[7:]) for file in DEVICES.glob("davinci[0-9]*"))
    if not present:
        raise LookupError(f"{DEVICES} lists no NPU")
    visible = os.getenv("ASCEND_RT_VISIBLE_DEVICES")
    npu = present[int(visible.split(",")[device]) if visible else device]
    allowed, peers = _by_node(os.sched_getaffinity(0)), present
    if len(allowed) == os.cpu_count():  # Other containers may have the other NPUs, and these CPUs.
        in_a_machine = 16 if is_a3(torch_npu.npu.get_device_name()) else 8
        peers = list(range(round_up(present[-1] + 1, in_a_machine)))
    near = _cpus_near_npus()
    if set(peers) <= near.keys():
        close = {each: [cpu for cpu in allowed if cpu in near[each]] for each in peers}
        shares = {
            each: _share(cpus, [other for other in peers if close[other] == cpus], each)
            for each, cpus in close.items()
        }
        if all(len(cpus) > len(BUSY_THREADS) for cpus in shares.values()):
            return shares[npu]
    if len(cpus := _share(allowed, peers, npu)) <= len(BUSY_THREADS):
        raise LookupError(
            f"{len(allowed)} CPUs are too few for {len(peers)} NPUs to have three each"
        )
    return cpus


def _share(cpus: Sequence[int], npus: Sequence[int], npu: int) -> list[int]:
    size = len(cpus) // len(npus)
    return list(cpus[npus.index(npu) * size :][:size])


def _by_node(cpus: set[int]) -> list[int]:
    """With hyper-threading, a NUMA node's CPUs are not numbered in one run."""
    nodes = {
        cpu: int(file.parent.name[4:])
        for file in NODES.glob("node[0-9]*/cpulist")
        for cpu in _from_ranges(file.read_text())
    }
    return sorted(cpus, key=lambda cpu: (nodes.get(cpu, 0), cpu))


def _cpus_near_npus() -> dict[int, set[int]]:
    """Each NPU's nearest CPUs, from `npu-smi`. Only an A2's table lists them."""
    command = "npu-smi", "info", "-t", "topo"
    try:
        table = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    rows = re.findall(r"(?m)^NPU(\d+)\s.*?[ \t](\d[\d, \t-]*)$", table)
    return {int(npu): _from_ranges(cpus) for npu, cpus in rows}


def _from_ranges(text: str) -> set[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _as_ranges(cpus: Sequence[int]) -> str:
    firsts = (cpu for cpu in sorted(cpus) if cpu - 1 not in cpus)
    lasts = (cpu for cpu in sorted(cpus) if cpu + 1 not in cpus)
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
