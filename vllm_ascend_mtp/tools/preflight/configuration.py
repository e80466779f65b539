"""From a `config.json` and `vllm serve` flags to the config of rank 0."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from unittest.mock import patch

from vllm_ascend_mtp.config.files import READ_BY_VLLM, check_file, fault_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# These say where ranks run and how they meet, not what a rank computes.
_PLACEMENT = (
    "nnodes",
    "node_rank",
    "master_addr",
    "data_parallel_address",
    "data_parallel_backend",
    "data_parallel_external_lb",
    "data_parallel_hybrid_lb",
    "data_parallel_multi_port_external_lb",
    "data_parallel_rank",
    "data_parallel_size_local",
    "data_parallel_start_rank",
    "kv_events_config",
    "numa_bind",
    "device_ids",
)


def stage_model(model: Path, folder: Path) -> list[str]:
    """Make `folder` a model directory with that config. Returns notes on what was left out."""
    source = model / "config.json" if model.is_dir() else model
    try:
        config = json.loads(source.read_bytes())
    except ValueError as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(config, dict) or not config.get("architectures"):
        raise ValueError(f'{source} is not a model\'s config.json: it has no "architectures".')
    beside = source.parent.iterdir() if source.name == "config.json" else ()
    others = [path for path in beside if path != source]
    for path in others:
        (folder / path.name).symlink_to(path.resolve())

    notes, suffixes = [], {path.suffix for path in others}
    if model.is_file() and (fault := fault_of(source)):  # Perhaps not the copy that is served.
        notes.append("`vllm serve` would refuse this file: {}. {}.".format(*fault))
    for file in [source] * model.is_dir() + [path for path in others if path.name in READ_BY_VLLM]:
        check_file(file)
    if ".py" not in suffixes:
        config.pop("auto_map", None)  # It names code that was not downloaded with the config.
    is_described = any(path.match("quant_model_description*.json") for path in others)
    is_bare = ".safetensors" not in suffixes and not is_described
    if is_bare and config.pop("quantization_config", None):
        notes.append(
            "The config's quantization_config is left out: this is the model's bf16 form, "
            "or its W8A8 form with --quantization ascend."
        )
    (folder / "config.json").write_text(json.dumps(config))
    return notes


def configure(
    model: Path, flags: Sequence[str], recipe: str | None = None, placement: Path | None = None
) -> tuple[VllmConfig, list[str]]:
    """The config, and notes on what was left out. It refuses what `vllm serve` would."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm_ascend_mtp.quantization.description import DESCRIPTION, Description
    from vllm_ascend_mtp.tools.preflight.server_flags import check_and_drop_server_flags
    from vllm_ascend_mtp.tools.preflight.typical import RECIPES, typical_description

    parser = FlexibleArgumentParser(
        prog="vllm-ascend-mtp preflight", usage="%(prog)s MODEL [FLAG...]"
    )
    given = make_arg_parser(parser).parse_args([str(model), *flags])
    check_and_drop_server_flags(given)
    for name in _PLACEMENT:
        setattr(given, name, parser.get_default(name))
    notes = []
    if given.kv_transfer_config is not None:
        notes.append("--kv-transfer-config is checked, but the transfer is not run or counted.")
    is_described = Description.find(str(model), None) is not None
    if recipe is not None:
        if is_described or given.quantization not in (None, "ascend"):
            rival = f"its {DESCRIPTION}" if is_described else f"--quantization {given.quantization}"
            raise ValueError(f"--quantize is for a bare config, and this model has {rival}.")
        given.quantization = "ascend"
    if given.quantization == "ascend" and not is_described:
        config, recipe = json.loads((model / "config.json").read_bytes()), recipe or "W8A8"
        (model / DESCRIPTION).write_text(json.dumps(typical_description(config, recipe)))
        attention, experts = RECIPES[recipe]
        notes.append(
            f"There is no {DESCRIPTION}, so attention is {attention}, routed experts are "
            f"{experts} and the other MLPs W8A8_DYNAMIC."
        )
    if placement is not None:
        balance = given.additional_config.get("eplb_config") or {}
        if not isinstance(balance, dict) or balance.get("expert_placement_path"):
            raise ValueError(
                "--placement needs eplb_config to be a JSON object without expert_placement_path."
            )
        balance = balance | {"expert_placement_path": str(placement)}
        given.additional_config = given.additional_config | {"eplb_config": balance}
    vars(given).update(
        model=str(model),
        load_format="dummy",
        model_loader_extra_config={},
        skip_tokenizer_init=True,
        # No such executor is started, but vLLM refuses pipeline parallelism with "uni".
        distributed_executor_backend="mp" if given.pipeline_parallel_size > 1 else "uni",
        tokenizer=None,
        worker_cls="vllm_ascend_mtp.tools.preflight.rank.ShapesWorker",
    )
    engine = AsyncEngineArgs.from_cli_args(given)
    with patch("vllm_ascend_mtp.transfer.config._check_mooncake"):  # No cache will move.
        config = engine.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if config.model_config.is_multimodal_model:
        raise ValueError("preflight takes text models only. Give it the language model's config.")
    return config, notes
