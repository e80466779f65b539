"""More than one machine, each a process group of its own on loopback."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.harness.layouts import DP2, EP, TP2, serve
from tests.harness.server import ENVIRONMENT, ROOT, free_port
from tests.harness.trial import check_decoding_stays_in_graphs, mixed_jobs, run_trial

pytestmark = [pytest.mark.simulated, pytest.mark.ranks]
JOBS = mixed_jobs(3, ordinary=0)[:8]


def check(server, judge):
    run_trial(server, judge, 3, JOBS).check()
    check_decoding_stays_in_graphs(server, ranks=2)


def test_tp_across_two_nodes(demo_model, judge):
    both = *TP2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    with (
        closing(serve(demo_model, 3, *both, "--node-rank", 1, "--headless")),
        serve(demo_model, 3, *both, "--node-rank", 0) as head,
    ):
        check(head, judge)


def test_dp_with_a_headless_node(demo_model, judge):
    both = "--data-parallel-size-local", 1, "--data-parallel-address", "127.0.0.1"
    both += *EP, "--data-parallel-rpc-port", free_port()
    second = "--data-parallel-size", 2, "--data-parallel-start-rank", 1, "--headless"
    with (
        closing(serve(demo_model, 3, *both, *second)),
        serve(demo_model, 3, *both, *DP2) as head,
    ):
        check(head, judge)


@contextmanager
def ray_cluster():
    port = free_port()
    # Ray's socket paths must be short, so this is not under pytest's folder.
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks cloud providers' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        client = {
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: keep to localhost.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": home,
            "ASCEND_RT_VISIBLE_DEVICES": "2,5",
        }
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        node = {"HOME": home, "XDG_CACHE_HOME": cache, "PYTHONPATH": str(ROOT), "PLANTED_FAULT": ""}
        log = Path(home, "ray.log")
        with log.open("w") as output:
            head = psutil.Popen(
                [
                    *(Path(sys.executable).with_name("ray"), "start", "--head", "--block"),
                    *("--node-ip-address=127.0.0.1", f"--port={port}", "--num-cpus=1"),
                    *('--resources={"NPU": 2}', "--object-store-memory=100000000"),
                    *("--include-dashboard=false", "--disable-usage-stats"),
                ],
                env=os.environ | ENVIRONMENT | client | node,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        try:
            while "Ray runtime started" not in log.read_text():
                assert head.poll() is None, log.read_text()
                time.sleep(0.25)
            yield client
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*head.children(recursive=True), head]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            head.wait()


def test_the_ray_executor(demo_model, judge):
    executor = "--distributed-executor-backend", "ray"
    with ray_cluster() as client, serve(demo_model, 3, *TP2, *EP, *executor, env=client) as server:
        check(server, judge)
        assert sorted(server.ask_every_rank("physical_device")) == [2, 5]
