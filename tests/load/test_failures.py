"""What goes wrong around a server is named, and leaves no process behind."""

import os
import re
import shutil
import signal
import socket

import pytest

from tests.demo_checkpoint import derived
from tests.harness.command import config_of
from tests.harness.layouts import TP2, serve
from tests.harness.server import FORKED_ENGINE, Server, ServerDied, free_port
from tests.transfer.pair import eventually


def check_dies(server, message):
    with pytest.raises(ServerDied) as death, server:
        pass
    assert re.search(message, str(death.value)), death.value
    assert server.process.returncode > 0


@pytest.mark.slow
@pytest.mark.parametrize("quantized", [None, "W8A8"])
@pytest.mark.parametrize("kept", [0, 100, 3_000_000])
def test_a_truncated_weight_file(tmp_path, quantized, kept):
    model = shutil.copytree(derived("deepseek-v3", quantized), tmp_path / "model")
    (file,) = model.glob("*.safetensors")
    os.truncate(file, kept)
    with pytest.raises(ValueError, match=f"{file} is cut short"):
        config_of(model)


def test_too_little_memory_for_a_cache(demo_model):
    flags = "--gpu-memory-utilization", 0.005
    check_dies(serve(demo_model, 3, *flags), "No available memory for the cache blocks")


@pytest.mark.simulated
def test_too_little_memory_for_the_weights(demo_model):
    small = {"VLLM_ASCEND_MTP_SIM_MEMORY_MB": "24"} | FORKED_ENGINE
    check_dies(serve(derived("deepseek-v3-wide"), 3, env=small), "NPU out of memory")


def test_a_port_in_use(demo_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        check_dies(Server(demo_model, port=taken.getsockname()[1]), "Address already in use")


@pytest.mark.ranks
def test_a_node_that_never_joins(demo_model):
    flags = *TP2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    check_dies(
        serve(demo_model, 3, *flags, "--distributed-timeout-seconds", 5), "1/2 clients joined"
    )


@pytest.mark.ranks
@pytest.mark.parametrize("moment", ["Loading weights took", "Application startup complete"])
def test_ctrl_c_leaves_no_process(demo_model, moment):
    server = serve(demo_model, 3, *TP2)
    try:
        eventually(lambda: moment in server.log, patience=300)
        assert len(server.processes()) >= 4
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.wait_until_gone() == []
    finally:
        server.close()
