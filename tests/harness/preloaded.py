"""Runs Python programs in forks of a process that has already imported vLLM and the plugin.

Imports are most of a small server's start-up, and the suite starts over a hundred.
"""

import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
import warnings
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.harness.preload"])
# A status can be read only once, and starting a process reads those of the others.
_reading_status = threading.Lock()


def inspect_models_in_process():
    """vLLM would start Python afresh for each architecture that the machine has not yet seen."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def _keep_the_port_from_engines():
    """As under `spawn`, which `vllm serve` uses by default.

    As it stops, vLLM logs the command line of any other process that holds its port. If that is a
    worker that it has just killed, the attempt raises, and the server exits with 1.
    """
    from vllm.entrypoints.launchers import launcher

    create = launcher.create_server_socket

    def create_and_note(*args, **options):
        listener = create(*args, **options)
        multiprocessing.util.register_after_fork(listener, socket.socket.close)
        return listener

    launcher.create_server_socket = create_and_note


def _look_for_kernels_in_vllm_only():
    """To override kernels, each worker would look through every library that is imported."""
    from vllm.triton_utils import dispatcher

    rebind = dispatcher._rebind_impls

    def rebind_in_vllm(replacements):
        modules = {name: each for name, each in sys.modules.items() if name.startswith("vllm")}
        with patch.object(dispatcher, "sys", SimpleNamespace(modules=modules)):
            rebind(replacements)

    dispatcher._rebind_impls = rebind_in_vllm


def _run(module, arguments, environment, cwd, outputs):
    import torch
    from vllm.distributed.device_communicators import shm_broadcast

    from vllm_ascend_mtp.simulator import runtime

    os.setsid()
    os.chdir(cwd)
    for descriptor, path in enumerate(outputs, start=1):
        with open(path, "a") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.update(environment, VLLM_WORKER_MULTIPROC_METHOD="fork")
    runtime.settings.cache_clear()  # The program may name a chip.
    torch.set_num_threads(1)
    # A CUDA build of torch says so after any fork, and vLLM would then spawn its workers afresh.
    torch.cuda._is_in_bad_fork = lambda: False
    # vLLM's queues spin while they wait, which starves the ranks when they outnumber the cores.
    shm_broadcast.sched_yield = partial(time.sleep, 0.001)
    multiprocessing.set_start_method("fork", force=True)
    inspect_models_in_process()
    _keep_the_port_from_engines()
    _look_for_kernels_in_vllm_only()
    warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning)
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


class Preloaded:
    """`python -m MODULE ARGUMENTS`, with as much of `subprocess.Popen` as the tests use."""

    def __init__(self, module, arguments, environment, cwd, stdout, stderr):
        task = module, arguments, environment, cwd, (stdout, stderr)
        self._process = _context.Process(target=_run, args=task, name=module)
        with _reading_status:
            self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        with _reading_status:
            return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()

    def wait(self, timeout=None):
        multiprocessing.connection.wait([self._process.sentinel], timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.returncode
