"""Prefill and decode servers, and the example's router between any two of them."""

import asyncio
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from aiohttp import web

from examples.router import Router
from tests.harness.layouts import FEW_GRAPHS
from tests.harness.server import ENVIRONMENT, ROOT, Server, free_port, simulating
from tests.harness.trial import CHUNKED, check_decoding_stays_in_graphs, mixed_jobs, run_trial
from vllm_ascend_mtp.reference.language import prompt_ids

BLOCK = 128
# Two layers and the MTP layer, each with a latent of 512 and a rope of 64, in bf16.
BLOCK_BYTES = 3 * BLOCK * (512 + 64) * 2
WINDOWS = "--worker-extension-cls", "tests.transfer.worker.HandOverWindows"
OBSERVED = "--worker-cls", "tests.harness.worker.ObservedWorker", *WINDOWS
OBSERVED_ENVIRONMENT = {"PYTHONPATH": str(ROOT), "PLANTED_FAULT": "", "VLLM_SERVER_DEV_MODE": "1"}
STALLED = "A write has stalled."
# A cache as large as the device would only fill the machine's memory.
SMALL = *CHUNKED, *FEW_GRAPHS, "--num-gpu-blocks-override", 96
RECOMPUTE = "The decode server is computing"


class Side(Server):
    """One server, with its `--kv-transfer-config` as operators write it, passed through `wrap`."""

    def __init__(self, model, role, *flags, extra=None, env=None, fault="", wrap=dict, **transfer):
        self.kv_port = int(transfer.setdefault("kv_port", str(free_port())))
        transfer |= {"kv_connector": "MooncakeConnectorV1", "kv_role": f"kv_{role}"}
        config = json.dumps(wrap(transfer | {"kv_connector_extra_config": extra or {}}))
        eager = ["--enforce-eager"] * (role == "producer")
        flags = *SMALL, *eager, *flags, *WINDOWS, "--kv-transfer-config", config
        super().__init__(model, *flags, env=env, fault=fault)

    def wait_until_ready(self):
        super().wait_until_ready()
        self.rpc("watch_new_requests")


@contextmanager
def together(*servers):
    """They start side by side."""
    with ExitStack() as stack:
        for server in servers:
            stack.push(server)
        for server in servers:
            server.wait_until_ready()
        yield servers


class Endpoint(Server):
    """A server that something else has started."""

    def __init__(self, port, log):
        self.url, self._log, self._reports = f"http://127.0.0.1:{port}", log, log.parent


class Front(Server):
    """A router, which a trial can take for a server: the metrics are D's."""

    def metric(self, name):
        return self.decode.metric(name)


class Example(Front):
    def __init__(self, model, prefill_flags, decode_flags):
        self._scratch = tempfile.TemporaryDirectory()
        self._log, self._family = Path(self._scratch.name, "example.log"), set()
        port = three_free_ports()
        self.url = f"http://127.0.0.1:{port}"
        self.prefill, self.decode = Endpoint(port + 1, self._log), Endpoint(port + 2, self._log)
        command = [sys.executable, "examples/disaggregated_prefill.py"]
        command += ["--model", str(model), "--port", str(port)]
        for side, flags in ("prefill", prefill_flags), ("decode", decode_flags):
            command.append(f"--{side}-args={shlex.join(map(str, (*SMALL, *flags, *OBSERVED)))}")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                env=os.environ | ENVIRONMENT | OBSERVED_ENVIRONMENT,
                cwd=ROOT,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self):
        super().wait_until_ready()
        self.prefill.rpc("watch_new_requests")
        self.decode.rpc("watch_new_requests")

    def close(self):
        """The script's servers have process groups of their own."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        super().close()


def three_free_ports():
    """Below the range from which the kernel hands ports to the servers' own sockets."""
    for port in range(20_000 + os.getpid() % 3_000 * 3, 32_000, 3):
        with suppress(OSError):
            for each in range(port, port + 3):
                socket.create_server(("127.0.0.1", each)).close()
            return port
    raise OSError("There are no three free ports in a row.")


class Routed(Front):
    """The example's router, in this process."""

    def __init__(self, prefill, decode, prefill_dp_size=1):
        self.prefill, self.decode = prefill, decode
        self._router = Router(prefill.url, decode.url, prefill_dp_size)

    def __enter__(self):
        self._loop, port = asyncio.new_event_loop(), free_port()
        self._runner = web.AppRunner(self._router.app, handler_cancellation=True)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", port).start())
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{port}"
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print(self.prefill.excerpt, self.decode.excerpt, sep="\n-- decode --\n")
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)


def eventually(condition, patience=90):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.1)


def check_no_block_is_held(*servers):
    for server in servers:
        eventually(lambda server=server: server.metric("kv_cache_usage_perc") == 0)


def prefill(server, prompt, **params):
    """What a proxy does first. vllm-ascend's sends no `transfer_id`."""
    asked = {"do_remote_decode": True, "do_remote_prefill": False} | params
    reply = server.post("/v1/completions", prompt=prompt, max_tokens=1, kv_transfer_params=asked)
    assert reply.ok, reply.text
    return reply.json()["kv_transfer_params"]


def check_caches_are_equal(front, layers=6, heads=1, seed=1, prompt=None):
    def entries(server):
        merged = {}
        for rank in server.ask_every_rank("newest_prompt"):
            for name, checksum in rank.items():
                assert merged.setdefault(name, checksum) == checksum, f"replicas differ at {name}"
        return merged

    for server in front.prefill, front.decode:  # Or idle DP ranks would report older prompts.
        server.rpc("forget_newest_prompt")
    prompt = prompt or prompt_ids(3 * BLOCK + 50, seed)
    front.generate(prompt, 4)
    sent = entries(front.prefill)
    assert len(sent) == layers * heads * (len(prompt) - 1)
    assert len(set(sent.values())) > len(prompt)
    differing = {name.split()[0] for name, _ in entries(front.decode).items() ^ sent.items()}
    assert not differing, f"these caches differ: {sorted(differing)}"


def edge_jobs(seed, ordinary):
    edges = 1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 2 * BLOCK + 1
    jobs = [(prompt_ids(length, seed + length), 60) for length in edges]
    return jobs + mixed_jobs(3, seed)[:ordinary]


def check_hand_overs(front, judge, seed, ranks=1, ordinary=8):
    """The judge through the router."""

    def counts():
        check_no_block_is_held(front.prefill, front.decode)
        sent = front.prefill.metric("mooncake_bytes_transferred_sum")
        names = "external_prefix_cache_hits_total", "prefix_cache_hits_total"
        return sent, *map(front.decode.metric, names), front.decode.log.count(RECOMPUTE)

    jobs, before = edge_jobs(seed, ordinary), counts()
    run_trial(front, judge, drafts=3, jobs=jobs).check()
    sent, pulled, found, recomputed = (b - a for a, b in zip(before, counts(), strict=True))
    assert pulled == sum(len(prompt) for prompt, _ in jobs)
    assert found == recomputed == 0
    assert sent == BLOCK_BYTES * sum(-(-len(prompt) // BLOCK) for prompt, _ in jobs)
    check_decoding_stays_in_graphs(front.decode, ranks)
    if simulating():
        for ledger in front.decode.rpc("every_step_ledger"):
            assert ledger["launches"] <= 12 * ledger["decode_steps"]


def ask(server, prompt, **options):
    body = {"max_tokens": 30, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return server.post("/v1/completions", prompt=prompt, **body | options)


def check_error(reply, status, message):
    assert reply.status_code == status, reply.text
    assert message in reply.json()["error"]["message"]


def check_text(judge, prompt, reply):
    assert reply.ok, reply.text
    assert judge.verdict([(prompt, reply.json()["choices"][0]["token_ids"])]).within_margin == 1
