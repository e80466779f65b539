"""Which CPUs a worker takes, on machines that are made of files."""

import os
import threading
from pathlib import Path

import pytest
import torch_npu

from tests.harness.command import config_of
from vllm_ascend_mtp.worker import binding

A2, A3 = "Ascend910B3", "Ascend910_9392"
ON = "--additional-config", '{"enable_cpu_binding": "True"}'
THREADS = {11: "python", 12: "acl_thread", 13: "release_thread", 14: "hccl_watchdog_t"}
NEAR = "144-167", "144-167", "96-119", "96-119", "0-23", "0-23", "48-71", "48-71"
TOPOLOGY = "\t   NPU0  NPU1  CPU Affinity\n" + "".join(
    f"NPU{npu}       X     HCCS  {cpus}  \n" for npu, cpus in enumerate(NEAR)
)


@pytest.fixture
def bind(demo_model, tmp_path, monkeypatch):
    """Gives what the worker says, and each thread's CPUs. No real thread is bound."""

    def write(name, text=""):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def run(device, chip=A3, npus=range(16), cpus=320, allowed=None, nodes=(), flags=ON, topo=""):
        config, bound = config_of(demo_model, *flags), {}
        for name in ["davinci_manager", *(f"davinci{npu}" for npu in npus)]:
            write(f"dev/{name}")
        for number, name in THREADS.items():
            write(f"threads/{number}/comm", f"{name}\n")
        for number, listed in enumerate(nodes):
            write(f"nodes/node{number}/cpulist", f"{listed}\n")
        write("npu-smi", f"#!/bin/sh\nprintf '{topo}'\n").chmod(0o755)
        with monkeypatch.context() as machine:
            machine.setenv("PATH", str(tmp_path))
            for name, folder in {"DEVICES": "dev", "NODES": "nodes", "THREADS": "threads"}.items():
                machine.setattr(binding, name, tmp_path / folder)
            machine.setattr(torch_npu.npu, "get_device_name", lambda: chip)
            machine.setattr(os, "cpu_count", lambda: cpus)
            machine.setattr(os, "sched_getaffinity", lambda _: set(allowed or range(cpus)))
            machine.setattr(os, "sched_setaffinity", lambda t, to: bound.update({t: sorted(to)}))
            return binding.bind_worker(config, device), bound

    return run


def test_the_runtimes_threads_get_a_cpu_each_and_the_others_the_rest(bind):
    rest = list(range(60, 78))
    assert bind(3) == ("bound to 60-79", {11: rest, 12: [78], 13: [79], 14: rest})


def test_a_server_goes_by_its_npus_number_in_the_machine(bind, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5")
    assert bind(1, npus=range(8, 16))[0] == "bound to 260-279"


def test_a_container_shares_its_own_cpus_among_its_own_npus(bind):
    assert bind(1, npus=[4, 5], allowed=range(100, 110))[0] == "bound to 105-109"


def test_an_a2s_workers_share_the_cpus_near_their_npus(bind):
    said = [bind(device, A2, range(8), 192, topo=TOPOLOGY)[0] for device in (0, 1, 6)]
    assert said == ["bound to 144-155", "bound to 156-167", "bound to 48-59"]


def test_no_worker_takes_near_cpus_unless_all_can(bind):
    assert bind(4, A2, range(8), 192, range(48), topo=TOPOLOGY)[0] == "bound to 24-29"


def test_a_share_stays_in_one_numa_node(bind):
    nodes = "0-15,32-47", "16-31,48-63"
    assert bind(2, A2, range(8), 64, nodes=nodes)[0] == "bound to 32-39"


@pytest.mark.parametrize(
    ("machine", "variables", "reason"),
    [
        ({"cpus": 32}, {}, "32 CPUs are too few for 16 NPUs"),
        ({"npus": []}, {}, "lists no NPU"),
        ({}, {"CPU_AFFINITY_CONF": "1"}, "left to torch-npu"),
        ({"flags": (*ON, "--numa-bind")}, {}, "left to --numa-bind"),
        ({"flags": (ON[0], '{"enable_cpu_binding": false}')}, {}, "enable_cpu_binding is off"),
    ],
)
def test_a_worker_that_stays_unbound_says_why(bind, monkeypatch, machine, variables, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    said, bound = bind(0, **machine)
    assert (reason in said, bound) == (True, {}), said


def test_a_real_thread_is_found_by_its_name():
    allowed, named, done = os.sched_getaffinity(0), threading.Event(), threading.Event()

    def wait():
        Path("/proc/thread-self/comm").write_text("acl_thread")
        named.set()
        done.wait()

    (thread := threading.Thread(target=wait)).start()
    try:
        named.wait(10)
        binding.bind_threads(allowed, {"acl_thread": max(allowed)})
        assert os.sched_getaffinity(thread.native_id) == {max(allowed)}
        assert os.sched_getaffinity(0) == allowed
    finally:
        done.set()
