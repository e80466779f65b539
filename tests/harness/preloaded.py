"""Starts the `vllm` command from a process that has already imported it.

Imports are most of a small server's start-up, and the suite starts dozens.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
import time
from functools import partial

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "vllm.entrypoints.cli.main",
        "vllm.entrypoints.cli.benchmark.main",
        "vllm.entrypoints.cli.launch",
        "vllm.entrypoints.cli.openai",
        "vllm.entrypoints.cli.run_batch",
        "vllm.entrypoints.cli.serve",
        "vllm.model_executor.models.deepseek_mtp",
        "vllm.v1.engine.core",
        "vllm_ascend_mtp.compat.kernel_table",
        "vllm_ascend_mtp.worker.worker",
    ]
)


def _run(arguments, environment, cwd, log):
    import torch
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.entrypoints.cli.main import main

    gc.freeze()  # Or each of vLLM's collections at start-up copies the inherited heap.
    os.setsid()
    os.chdir(cwd)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(environment)
    torch.set_num_threads(1)
    # A CUDA build of torch says so after any fork, and vLLM would then spawn its workers afresh.
    torch.cuda._is_in_bad_fork = lambda: False
    # vLLM's queues spin while they wait, which starves the ranks when they outnumber the cores.
    shm_broadcast.sched_yield = partial(time.sleep, 0.001)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = arguments
    main()


class PreloadedVllm:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, environment, cwd, log):
        self._process = _context.Process(target=_run, args=(arguments, environment, cwd, log))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("vllm", timeout)
        return self.returncode
