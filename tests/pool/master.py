"""A real Mooncake master on loopback, and the flags of a server that joins its pool."""

import json
import socket
import subprocess
from contextlib import suppress
from importlib.resources import files

from tests.harness.server import free_port
from tests.transfer.pair import eventually


def pool_entry(role="both", **extra):
    return {
        "kv_connector": "AscendStoreConnector",
        "kv_role": f"kv_{role}",
        "kv_connector_extra_config": {"lookup_rpc_port": "0", "backend": "mooncake"} | extra,
    }


def beside(transfer, **extra):
    """The settings of a prefill or decode server that also has a pool."""
    connectors = [transfer, pool_entry(transfer["kv_role"].removeprefix("kv_"), **extra)]
    return {
        "kv_connector": "MultiConnector",
        "kv_role": transfer["kv_role"],
        "kv_connector_extra_config": {"connectors": connectors},
    }


class Master:
    def __init__(self, folder):
        self.port, self.process, self._log = free_port(), None, folder / "master.log"
        self.file = folder / "mooncake.json"
        settings = {
            "metadata_server": "P2PHANDSHAKE",
            "master_server_address": f"127.0.0.1:{self.port}",
            "protocol": "tcp",
            "global_segment_size": "128MB",
            "local_buffer_size": "16MB",
        }
        self.file.write_text(json.dumps(settings))
        self.environment = {"MOONCAKE_CONFIG_PATH": str(self.file)}

    def start(self):
        command = [files("mooncake") / "mooncake_master", "--rpc_thread_num=2"]
        command += ["--rpc_address=127.0.0.1", f"--rpc_port={self.port}"]
        command += ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        eventually(self._answers)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, self._log.read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
