"""The demo models as Hugging Face checkpoints."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerFast

from vllm_ascend_mtp.reference import vocabulary
from vllm_ascend_mtp.reference.layers import Config
from vllm_ascend_mtp.tools.demo.model import CONFIG, DemoModel

_STORED_IN_FP32 = "e_score_correction_bias", "indexer.k_norm.weight", "indexer.k_norm.bias", "A_log"


@dataclass
class Checkpoint:
    """The contents of config.json, and the tensors by name."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    tokenizer: PreTrainedTokenizerFast | None = None
    """If set, it is saved instead of the default tokenizer."""

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read a checkpoint, and convert its tensors to fp32."""
        config = json.loads((directory / "config.json").read_text(encoding="utf-8-sig"))
        tensors = load_file(directory / "model.safetensors")
        return cls(config, {name: tensor.float() for name, tensor in tensors.items()})

    def write(self, directory: Path) -> None:
        tensors = {
            name: tensor.to(
                torch.float32 if name.endswith(_STORED_IN_FP32) else torch.bfloat16, copy=True
            ).contiguous()
            for name, tensor in self.tensors.items()
        }
        (directory / "model.safetensors").write_bytes(save(tensors, metadata={"format": "pt"}))
        generation = {"bos_token_id": vocabulary.BOS, "eos_token_id": vocabulary.EOS}
        for name, content in (("config.json", self.config), ("generation_config.json", generation)):
            (directory / name).write_text(json.dumps(content, indent=2) + "\n")
        longest = self.config.get("text_config", self.config)["max_position_embeddings"]
        (self.tokenizer or vocabulary.build_tokenizer(longest)).save_pretrained(directory)

    def parsed_config(self) -> Config:
        return AutoConfig.for_model(**json.loads(json.dumps(self.config)))

    def attention_prefixes(self) -> list[str]:
        """The target's layers, then the drafter."""
        layers = range(self.config["num_hidden_layers"] + 1)
        return [f"model.layers.{layer}.self_attn." for layer in layers]


def write_checkpoint(model: DemoModel, directory: Path) -> None:
    Checkpoint(CONFIG, model.checkpoint_tensors()).write(directory)
