"""Corrects a ModelSlim checkpoint's `config.json`, which vLLM validates before any hook runs."""

from typing import Any

from transformers import DeepseekV3Config
from vllm.transformers_utils.config import HFConfigParser
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vllm_ascend_mtp.compat.patching import patch_once
from vllm_ascend_mtp.quantization.description import description_file

# What `--mindie_format` calls DeepSeek-V3 and R1. Neither transformers nor vLLM knows the name.
_MINDIE_DEEPSEEK = "deepseekv2"


def drop_foreign_quantization_config() -> None:
    """Drop `quantization_config` from config.json if there is a ModelSlim description file.

    In such a checkpoint, the entry is either meant for MindIE or left over from an FP8 original.
    """
    stock = HFConfigParser.parse

    def parse(
        parser: Any, model: Any, trust_remote_code: bool, revision: str | None = None, **more: Any
    ) -> tuple[dict, Any]:
        if description_file(str(model), revision) is None:
            return stock(parser, model, trust_remote_code, revision, **more)
        entries = get_hf_file_to_dict("config.json", model, revision) or {}
        if entries.get("model_type") == _MINDIE_DEEPSEEK:
            entries["model_type"] = DeepseekV3Config.model_type
            config = DeepseekV3Config.from_dict(entries, name_or_path=str(model))
        else:
            entries, config = stock(parser, model, trust_remote_code, revision, **more)
        for fields in (entries, vars(config), vars(config.get_text_config())):
            fields.pop("quantization_config", None)
        return entries, config

    patch_once(HFConfigParser, "parse", parse)
