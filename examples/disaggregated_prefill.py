"""Starts a router on PORT, a prefill server on PORT + 1 and a decode server on PORT + 2.

Everything is on loopback. docs/disaggregated-prefill.md says how to run across machines.
"""

import argparse
import asyncio
import ctypes
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from aiohttp import web
from router import Router

HOST = "127.0.0.1"
LOOPBACK = {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
GRACE_S = 20
_PR_SET_PDEATHSIG = 1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, metavar="DIR")
    parser.add_argument("--port", type=int, default=8000)
    for side in ("prefill", "decode"):
        parser.add_argument(
            f"--{side}-args",
            type=shlex.split,
            default=[],
            metavar="FLAGS",
            help=f"flags for the {side} server's `vllm serve`, as --{side}-args='...'",
        )
    arguments = parser.parse_args()
    for port in range(arguments.port, arguments.port + 3):
        try:
            socket.create_server((HOST, port)).close()
        except (OSError, OverflowError) as error:
            parser.error(f"cannot listen on port {port}: {error}")
    return arguments


def read_flags(flags: list[str]) -> argparse.Namespace:
    """The few of a server's flags that this script needs to know."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--tensor-parallel-size", "-tp", dest="tp", type=int, default=1)
    parser.add_argument("--data-parallel-size", "-dp", dest="dp", type=int, default=1)
    parser.add_argument("--prefill-context-parallel-size", "-pcp", dest="pcp", type=int, default=1)
    parser.add_argument("--pipeline-parallel-size", "-pp", dest="pp", type=int, default=1)
    parser.add_argument("--kv-transfer-config", dest="transfer", type=json.loads, default={})
    known, _ = parser.parse_known_args(flags)
    known.ranks = known.tp * known.dp * known.pcp * known.pp
    return known


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def start(model: str, flags: list[str], role: str, port: int, first_npu: int) -> subprocess.Popen:
    known = read_flags(flags)
    transfer = {"kv_connector": "MooncakeConnectorV1", "kv_role": role, "kv_port": free_port()}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += ["--host", HOST, "--port", str(port)]
    command += ["--kv-transfer-config", json.dumps(transfer | known.transfer)]

    npus = [str(index) for index in range(first_npu + known.ranks)]
    if VISIBLE_DEVICES in os.environ:
        npus = os.environ[VISIBLE_DEVICES].split(",")
    if len(npus) < first_npu + known.ranks:
        sys.exit(f"The two servers need more than the {len(npus)} NPUs in {VISIBLE_DEVICES}.")
    own_npus = ",".join(npus[first_npu : first_npu + known.ranks])
    return subprocess.Popen(
        command,
        env=os.environ | LOOPBACK | {VISIBLE_DEVICES: own_npus},
        process_group=0,
        # Even if this script is killed outright, its servers are told to stop.
        preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )


def stop(servers: list[subprocess.Popen]) -> None:
    for server in servers:
        server.terminate()
    for server in servers:
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE_S)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


async def route(router: Router, port: int, servers: dict[str, subprocess.Popen]) -> int:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    # Cancelling a handler closes its own requests, which is how a hang-up reaches the servers.
    runner = web.AppRunner(router.app, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, HOST, port).start()
        running, ready = dict(servers), False
        while not stopping.is_set():
            if not ready and (ready := await router.unready_side() is None):
                print(f"The router is ready at http://{HOST}:{port}", flush=True)
            for side in [side for side, server in running.items() if server.poll() is not None]:
                status = running.pop(side).returncode
                print(f"The {side} server exited with status {status}.", file=sys.stderr)
                # Once in service, one side may be restarted by hand on its port.
                if not (ready and running):
                    return 1
            await asyncio.sleep(0.5)
        return 0
    finally:
        await runner.cleanup()


def main() -> int:
    arguments = parse_arguments()
    model, port, prefill = arguments.model, arguments.port, read_flags(arguments.prefill_args)
    servers = {}
    try:
        servers["prefill"] = start(model, arguments.prefill_args, "kv_producer", port + 1, 0)
        servers["decode"] = start(
            model, arguments.decode_args, "kv_consumer", port + 2, prefill.ranks
        )
        router = Router(f"http://{HOST}:{port + 1}", f"http://{HOST}:{port + 2}", prefill.dp)
        return asyncio.run(route(router, port, servers))
    finally:
        stop(list(servers.values()))


if __name__ == "__main__":
    sys.exit(main())
