"""The real `vllm-router`, in front of any prefill and decode servers."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.server import Server, free_port


class VllmRouter(Server):
    def __init__(self, prefills, decodes):
        self._scratch, port = tempfile.TemporaryDirectory(), free_port()
        self._log, self._family = Path(self._scratch.name, "router.log"), set()
        self.url = f"http://127.0.0.1:{port}"
        flags = ["--vllm-pd-disaggregation", "--kv-connector", "mooncake"]
        flags += ["--policy", "round_robin", "--worker-startup-check-interval", 1]
        flags += ["--host", "127.0.0.1", "--port", port]
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        for server in prefills:
            flags += ["--prefill", server.url, server.kv_port]
        for server in decodes:
            flags += ["--decode", server.url]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "vllm_router.launch_router", *map(str, flags)],
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
