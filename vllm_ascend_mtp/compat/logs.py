"""Drops the lines of vLLM's log that describe code which the plugin has replaced."""

import logging

UNTRUE = {
    # The plugin builds the drafter's metadata inside its graphs.
    "vllm.v1.worker.gpu.spec_decode.speculator": "Attention backend(s) %s cannot update draft",
    # The plugin turns it off, and no user did.
    "vllm.config.vllm": "Inductor compilation was disabled by user settings",
    # It lists the native forms of layers that call Ascend's operators.
    "vllm.config.kernel": "Final IR op priority",
    # Recurrent layers call Ascend's operators, and no Triton kernel.
    "vllm.model_executor.layers.mamba.ops.ssu_dispatch": "Using %s Mamba SSU backend",
    # The worker binds itself after warm-up, and says so.
    "vllm.utils.numa_utils": "Automatic NUMA binding unavailable",
}


def drop_untrue_lines() -> None:
    for name in UNTRUE:
        logging.getLogger(name).addFilter(_is_true)


def _is_true(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(UNTRUE[record.name])
