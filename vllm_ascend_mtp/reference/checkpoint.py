"""Writes the demo model as a Hugging Face checkpoint."""

import json
from pathlib import Path

from safetensors.torch import save

from vllm_ascend_mtp.reference import vocabulary
from vllm_ascend_mtp.reference.demo_model import CONFIG, DemoModel


def write_checkpoint(model: DemoModel, directory: Path) -> None:
    weights = save(model.checkpoint_tensors(), metadata={"format": "pt"})
    (directory / "model.safetensors").write_bytes(weights)
    generation = {"bos_token_id": vocabulary.BOS, "eos_token_id": vocabulary.EOS}
    for name, content in (("config.json", CONFIG), ("generation_config.json", generation)):
        (directory / name).write_text(json.dumps(content, indent=2) + "\n")
    vocabulary.build_tokenizer(CONFIG["max_position_embeddings"]).save_pretrained(directory)
