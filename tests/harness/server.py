"""`vllm serve` on loopback, as a test drives it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.preloaded import Preloaded

ROOT = Path(__file__).parents[2]
VLLM = str(Path(sys.executable).with_name("vllm"))
START_TIMEOUT_S = 420
SIMULATE = "VLLM_ASCEND_MTP_SIMULATE"
# The simulator reads its own variable on import, which a preloaded server is past.
LATE = "LATE_SEED"
READ_ON_IMPORT = re.compile("_SIM_(?!CHIP)|ASCEND_RT|MAX_COMPLETION_PROMPTS")
ENVIRONMENT = {
    SIMULATE: "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "OMP_NUM_THREADS": "1",
}

# For a server that starts Python afresh: its engine then need not import everything again.
FORKED_ENGINE = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}


class ServerDied(RuntimeError):
    pass


def simulating():
    """Otherwise the ledger cannot count waits, launches or collectives."""
    return SIMULATE in ENVIRONMENT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def mtp(drafts, method="mtp", **more):
    config = {"method": method, "num_speculative_tokens": drafts, **more}
    return "--speculative-config", json.dumps(config)


class Server:
    """`observed` runs the tests' own worker, which reports from every rank and plants `fault`."""

    def __init__(
        self,
        model,
        *flags,
        env=None,
        fault="",
        observed=True,
        python_path=None,
        command=VLLM,
        cwd=ROOT,
        port=None,
    ):
        self._scratch = tempfile.TemporaryDirectory()
        self._reports = Path(self._scratch.name)
        self._log = self._reports / "server.log"
        self._family = set()
        port = port or free_port()
        self.url = f"http://127.0.0.1:{port}"
        arguments = [command, "serve", str(model), *map(str, flags)]
        if "--headless" not in flags:
            arguments += ["--host", "127.0.0.1", "--port", str(port)]
        environment = os.environ | ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1"}
        if observed:
            arguments += ["--worker-cls", "tests.harness.worker.ObservedWorker"]
            paths = os.pathsep.join(str(path) for path in (ROOT, python_path) if path)
            environment |= {"PYTHONPATH": paths, "PLANTED_FAULT": fault}
        environment |= env or {}
        self._log.touch()
        # A real device does not survive a fork.
        fresh = python_path or any(map(READ_ON_IMPORT.search, env or ()))
        if observed and simulating() and not fresh:
            module, log = "vllm.entrypoints.cli.main", self._log
            self.process = Preloaded(module, arguments[1:], environment, cwd, log, log)
            return
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                arguments,
                env=environment,
                cwd=cwd,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            self.wait_until_ready()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print(self.excerpt)
        self.close()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def excerpt(self):
        """The end of the log, without the API server's echo of each failed request."""
        return re.sub(r"(?m)^\(APIServer.*\n", "", self.log)[-12_000:]

    def wait_until_ready(self):
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if requests.get(f"{self.url}/health", timeout=5).ok:
                    self.processes()
                    return
            except requests.RequestException:
                pass
            time.sleep(0.1)
        raise ServerDied(self.log[-20_000:])

    def processes(self):
        """Every live process that this server has been seen to start, itself included."""
        if self.process.poll() is None:
            root = psutil.Process(self.process.pid)
            self._family |= {root, *root.children(recursive=True)}
        return [p for p in self._family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]

    def stop(self):
        self.processes()
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(timeout=90)

    def wait_until_gone(self, timeout=60):
        """The processes that outlive the timeout."""
        deadline = time.monotonic() + timeout
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.2)
        return self.processes()

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        if self.process.poll() is None:  # It may not lead its group yet.
            with suppress(ProcessLookupError):
                self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        self._scratch.cleanup()

    def post(self, route, headers=None, **body):
        return requests.post(f"{self.url}{route}", json=body, headers=headers, timeout=600)

    def choices(self, prompt, max_tokens, headers=None, **options):
        body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | options
        reply = self.post("/v1/completions", headers, prompt=prompt, max_tokens=max_tokens, **body)
        assert reply.ok, reply.text
        return reply.json()["choices"]

    def generate(self, prompt, max_tokens, **options):
        return self.choices(prompt, max_tokens, **options)[0]["token_ids"]

    def generate_all(self, jobs, clients=8, **options):
        """`(prompt, output)` for each `(prompt, max_tokens)`, from several clients at once."""
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(lambda job: (job[0], self.generate(*job, **options)), jobs))

    def metric(self, name):
        return sum(self.metrics(name))

    def metrics(self, name):
        text = requests.get(f"{self.url}/metrics", timeout=60).text
        samples = [s for f in text_string_to_metric_families(text) for s in f.samples]
        values = [sample.value for sample in samples if sample.name == f"vllm:{name}"]
        assert values, f"no metric {name}"
        return values

    def rpc(self, method, *args):
        reply = self.post("/collective_rpc", method=method, args=args)
        assert reply.ok, reply.text
        return reply.json()["results"]

    def ask_every_rank(self, method):
        """By global rank. vLLM itself would pass on only the first DP rank's answers."""
        with tempfile.TemporaryDirectory(dir=self._reports) as folder:
            self.rpc("report", method, folder)
            files = sorted(Path(folder).iterdir(), key=lambda file: int(file.name))
            return [json.loads(file.read_text()) for file in files]
