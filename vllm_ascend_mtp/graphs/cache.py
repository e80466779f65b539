"""Where torchair's compiled graphs are kept between starts.

torchair loads whatever it finds, without guards. A folder's name is therefore a hash of everything
that its graph was traced from, and its contents are verified before torchair reads them.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch_npu
import vllm
from filelock import FileLock
from vllm import envs
from vllm.logger import init_logger

from vllm_ascend_mtp.config.forms import withdrawn
from vllm_ascend_mtp.config.refusals import refuse

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger("vllm.ascend_mtp")

_PACKAGE = Path(__file__).parents[1]
_SIGNIFICANT_BITS = 7


class GraphCache:
    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        default = Path(envs.VLLM_CACHE_ROOT, "torchair")
        self._root = Path(os.environ.get("TORCHAIR_CACHE_HOME") or default)
        try:
            self._root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            refuse(
                f"compiled graphs cannot be cached in {self._root} ({error.strerror})",
                "Set TORCHAIR_CACHE_HOME to a writable folder",
            )

    @contextmanager
    def folder(self, name: str) -> Iterator[Path]:
        """Yields a folder that is empty, or unchanged since this graph was compiled."""
        home = self._root / fingerprint(self._config)
        folder, seal = home / name, home / f"{name}.sha256"
        home.mkdir(exist_ok=True)
        with FileLock(home / f"{name}.lock"):
            if folder.exists() and not (seal.exists() and seal.read_bytes() == _contents(folder)):
                logger.warning("The cached graph in %s is damaged, and will be rebuilt.", folder)
                shutil.rmtree(folder)
            folder.mkdir(exist_ok=True)
            yield folder
            seal.write_bytes(_contents(folder))


def fingerprint(config: VllmConfig) -> str:
    """Weights are a graph's inputs, so only their shapes matter."""
    parallel, cache = config.parallel_config, config.cache_config
    scheduler = config.scheduler_config
    speculation = config.speculative_config
    facts = {
        "config": config.compile_factors(),
        "model": config.model_config.hf_config.to_json_string(),
        "masks_tokens": bool(config.model_config.masked_token_ids),
        "drafts": config.num_speculative_tokens,
        "synthetic": bool(speculation and speculation.synthetic_acceptance_rates),
        "logprobs_mode": config.model_config.logprobs_mode,
        "plain_forms": sorted(withdrawn),
        "shapes": [
            cache.num_gpu_blocks,
            cache.block_size,
            config.model_config.max_model_len,
            scheduler.max_num_seqs,
        ],
        "rank": [torch.distributed.get_rank(), parallel.data_parallel_index],
        "device": [torch_npu.npu.get_device_name(), torch_npu.npu.current_device()],
        "environment": [envs.compile_factors(), os.environ.get("HCCL_BUFFSIZE")],
        "libraries": [
            vllm.__version__,
            torch.__version__,
            torch_npu.__version__,
            torch_npu.npu.utils.get_cann_version(),
            # The cache holds Python bytecode.
            platform.python_version(),
        ],
        "plugin": _digest(_PACKAGE, _PACKAGE.rglob("*.py")),
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def round_for_cached_graphs(cache_bytes: int) -> int:
    """Rounds the KV cache size down, because free memory varies a little between starts.

    A cached graph is valid for only one size of KV cache.
    """
    step = 1 << max(cache_bytes.bit_length() - _SIGNIFICANT_BITS, 0)
    return cache_bytes // step * step


def _contents(folder: Path) -> bytes:
    return _digest(folder, filter(Path.is_file, folder.rglob("*"))).encode()


def _digest(folder: Path, files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in sorted(files):
        with file.open("rb") as stream:
            digest.update(bytes(file.relative_to(folder)))
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
