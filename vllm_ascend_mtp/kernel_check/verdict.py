"""Runs the checks that a configuration calls for, and has all ranks agree on the outcome."""

from __future__ import annotations

import copy
import gc
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import product

import torch
import torch_npu
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.logger import init_logger

from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.config.model_traits import is_recurrent, is_sparse
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.kernel_check import attention, caches, dense, experts, int8_norm, recurrent
from vllm_ascend_mtp.kernel_check.bench import Bench
from vllm_ascend_mtp.moe.exchange import Dispatch

logger = init_logger("vllm.ascend_mtp")

Check = Callable[[Bench], None]
Fault = tuple[str, Form | None, str]
"""What failed, the form that is to blame, and how it failed."""

PATIENCE = timedelta(seconds=120)
"""How long a rank whose exchange failed waits for the others, which may be stuck inside theirs."""
_REMEDY = "Run `vllm-ascend-mtp doctor`, and upgrade CANN and its operator package"
_EXACT = 'lengths: "exact", which makes the host wait for the device'
_EXCHANGES: list[Check] = [
    *(partial(experts.dispatch, adds=a, int8=b) for a, b in product((False, True), repeat=2)),
    *(partial(experts.all_to_all, int8=int8) for int8 in (False, True)),
]


def check_kernels(config: VllmConfig, device: torch.device) -> None:
    """Disable each fused form that fails on any rank. A failure with no fallback stops start-up."""
    started = time.perf_counter()
    # The test layers are cyclic garbage. In generation 0, they are freed without a full collection.
    gc.disable()
    try:
        while (forms := _try_forms(config, device)) is None:
            if Form.NZ_WEIGHTS in withdrawn and config.model_config.use_mla:
                withdrawn.setdefault(Form.PROLOG, "it takes only NZ weights")
    finally:
        gc.collect(0)
        gc.enable()
    torch_npu.npu.empty_cache()
    logger.info(
        "Checked the kernels in %.1f s. Fused forms in use: %s. Not in use: %s.",
        time.perf_counter() - started,
        ", ".join(form for form, why in forms.items() if why is None) or "none",
        ", ".join(f"{form} ({why})" for form, why in forms.items() if why) or "none",
    )


def _local_checks(config: VllmConfig) -> list[Check]:
    """The checks that need no communication, in order. Each may use operators checked before it."""
    model, quantized = config.model_config, config.quant_config is not None
    sparse, sharded = is_sparse(model), config.parallel_config.decode_context_parallel_size > 1
    images = model.multimodal_config
    table: dict[Check, object] = {
        dense.norms: True,
        int8_norm.norm_to_int8: quantized and model.use_mla,
        dense.activation: True,
        dense.rope: not model.use_mla,
        dense.int8_products: quantized,
        dense.draw: True,
        caches.gqa_write: not model.use_mla,
        caches.latent: model.use_mla,
        caches.indexer: sparse,
        attention.merge: sharded or not sparse,
        attention.paged: not sparse,
        attention.prefill: not sparse,
        attention.selected: sparse,
        attention.masked_copies: sparse and sharded,
        attention.tower: images and images.get_limit_per_prompt("image"),
        **dict.fromkeys(recurrent.CHECKS, is_recurrent(model)),
        experts.local: model.is_moe,
        experts.shared: model.is_moe and quantized,
    }
    return [check for check, applies in table.items() if applies]


@torch.inference_mode()
def _try_forms(config: VllmConfig, device: torch.device) -> dict[Form, str | None] | None:
    """Run all checks. Return None if a form was disabled, since its fallback is still untested."""
    # Layers register themselves in the current config, so use a copy.
    config = copy.copy(config)
    config.compilation_config = copy.deepcopy(config.compilation_config)
    bench = Bench(config, device)
    with set_current_vllm_config(config):
        if config.model_config.is_moe:
            # Creating the dispatch group is a collective, so do it before any rank can fail a
            # check.
            bench.moe = experts.narrow_layer(bench)
        if not _all_pass(_first_fault(bench, _local_checks(config))):
            return None
        # The exchanges are collectives, so they start only once every rank has passed so far.
        dispatches = Dispatch.of(config, torch_npu.npu.get_device_name())
        for check in _EXCHANGES if dispatches else ():
            fault = _first_fault(bench, [check])
            _await_the_others(fault)
            if not _all_pass(fault):
                return None
    return bench.forms


def _first_fault(bench: Bench, checks: list[Check]) -> Fault | None:
    try:
        for check in checks:
            check(bench)
    except RuntimeError as error:
        where = f"on rank {get_world_group().rank}"
        return bench.subject, bench.suspect, f"{where}, {' '.join(str(error).split())}"
    return None


def _await_the_others(fault: Fault | None) -> None:
    arrival = torch.distributed.barrier(get_world_group().cpu_group, async_op=True)
    if fault is None:
        arrival.wait()
        return
    try:
        arrival.wait(PATIENCE)
    except RuntimeError:
        subject, _, how = fault
        refuse(
            f"{subject} failed its start-up test, and other ranks are stuck in it: {how}", _REMEDY
        )


def _all_pass(mine: Fault | None) -> bool:
    world = get_world_group()
    faults: list[Fault | None] = [None] * world.world_size
    torch.distributed.all_gather_object(faults, mine, world.cpu_group)
    for subject, form, how in filter(None, faults):
        if form is None:
            refuse(f"{subject} failed its start-up test, and has no fallback: {how}", _REMEDY)
        if form not in withdrawn:
            withdrawn[form] = how
            switch = _EXACT if form is Form.MASKED_ATTENTION else f"the plain form of {form}"
            message = "%s failed its start-up test, so all ranks switch to %s: %s"
            logger.warning(message, subject, switch, how)
    return not any(faults)
