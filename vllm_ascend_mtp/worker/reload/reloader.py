"""A reload changes the weights on every rank, or on none."""

from __future__ import annotations

import gc
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch_npu
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import try_get_local_file

from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.quantization.checkpoint import DAMAGED, Checkpoint
from vllm_ascend_mtp.quantization.description import Description
from vllm_ascend_mtp.worker.reload.twin import RESTART, Twin
from vllm_ascend_mtp.worker.runner import AscendRunner

logger = init_logger("vllm.ascend_mtp")

_OURS = "vllm-ascend-mtp: "
_METADATA_KEYS = {"transformers_version", "_name_or_path"}


def check_reloadable(config: VllmConfig) -> None:
    spec = config.speculative_config
    for in_use, setting, reason in (
        (
            config.kv_transfer_config is not None,
            "--kv-transfer-config",
            "other servers could mix KV caches from the old and the new weights",
        ),
        (
            Settings.of(config).torchair_graph_config.enabled,
            "torchair_graph_config",
            "its graphs are compiled with the weights frozen",
        ),
        (
            spec is not None and (spec.custom_method or spec.method) == "medusa",
            '"method": "medusa"',
            "the heads are read only at start-up",
        ),
    ):
        if in_use:
            refuse(f"weights cannot be replaced with {setting}, as {reason}", "Restart the server")


class Reloader:
    def __init__(self, runner: AscendRunner) -> None:
        self._runner, self._config = runner, runner.vllm_config
        self._folder = self._config.model_config.model
        # Read now, since new weights may be saved over the old.
        self._settings = self._read_settings(self._folder)

    @torch.no_grad()
    def reload(self, folder: str | None) -> None:
        """`folder` defaults to that of the last load."""
        check_reloadable(self._config)
        started, failure, twins = time.perf_counter(), None, []
        folder = self._folder if folder is None else folder
        with set_current_vllm_config(self._config):
            try:
                self._check(folder)
                for twin in self._twins(folder):
                    twin.rehearse()
                twins = self._twins(folder)
            except Exception as error:
                failure = _reason(error, folder)
            gc.collect()
            _agree(failure)
            try:
                for twin in twins:
                    twin.write()
                torch_npu.npu.synchronize()
            except Exception as error:
                logger.exception("Stopping: the weights were only partly replaced: %s", error)
                os._exit(1)  # Otherwise it would serve a mixture of two models.
        self._folder = folder
        logger.info(
            "Reloaded the weights from %s in %.1f s.", folder, time.perf_counter() - started
        )

    def _check(self, folder: str) -> None:
        model = self._config.model_config
        if Path(folder).is_dir():
            Checkpoint(Path(folder))  # This raises an error that names any damaged file.
        elif folder != model.model or Path(folder).is_absolute():
            refuse(f"weights_path {folder!r} is not a folder", "Give one that every rank can read")
        old, new = self._settings, self._read_settings(folder)
        if old and not new:
            refuse(f"{folder} has no config.json", DAMAGED)
        keys = (old.keys() | new.keys()) - _METADATA_KEYS
        if old and (changed := sorted(key for key in keys if old.get(key) != new.get(key))):
            refuse(f"config.json in {folder} changes {', '.join(changed)}", RESTART)
        running = getattr(self._config.quant_config, "description", None)
        if Description.find(folder, self._revision(folder)) != running:
            refuse(f"{folder} is not quantized as the running model is", RESTART)

    def _twins(self, folder: str) -> list[Twin]:
        runner, config = self._runner, self._config
        twins = [Twin(config, config.model_config, folder, runner.model, None)]
        if (drafter := runner.get_draft_model()) is not None:
            spec = config.speculative_config
            draft = spec.draft_model_config
            place = folder if draft.model == config.model_config.model else draft.model
            with runner.draft_context():
                twins.append(
                    Twin(spec.apply_draft_overrides(config), draft, place, drafter, runner.model)
                )
        return twins

    def _revision(self, folder: str) -> str | None:
        model = self._config.model_config
        return model.revision if folder == model.model else None

    def _read_settings(self, folder: str) -> dict[str, Any]:
        file = try_get_local_file(folder, "config.json", self._revision(folder))
        try:
            return json.loads(file.read_bytes()) if isinstance(file, Path) else {}
        except ValueError as error:
            refuse(f"{file} is not JSON ({error})", DAMAGED)


def _reason(error: Exception, folder: str) -> str:
    if str(error).startswith(_OURS):
        return str(error)
    logger.exception("The weights cannot be reloaded.")
    if isinstance(error, torch.OutOfMemoryError):
        remedy = "Restart the server, with a lower --gpu-memory-utilization if it is to reload"
        return f"{_OURS}the device has no room for a second copy of one layer. {remedy}."
    return f"{_OURS}{folder} cannot be loaded ({type(error).__name__}: {error}). {DAMAGED}."


def _agree(failure: str | None) -> None:
    """Raises on all ranks if any has failed. They read different tensors, and maybe other disks."""
    world = get_world_group()
    failures: list[str | None] = [None] * world.world_size
    torch.distributed.all_gather_object(failures, failure, world.cpu_group)
    if first := next(filter(None, failures), None):
        raise ValueError(f"{first} No weight has changed.")
