"""The demo parser's config class. It is copied into the checkpoint, as InternVL ships its own."""

from typing import Any

from transformers import PreTrainedConfig, Qwen3Config


class InternVLChatConfig(PreTrainedConfig):
    model_type = "internvl_chat"

    def __init__(
        self, llm_config: dict | None = None, vision_config: dict | None = None, **others: Any
    ) -> None:
        super().__init__(**others)
        self.llm_config = Qwen3Config(**llm_config or {})
        self.vision_config = PreTrainedConfig(**vision_config or {})
