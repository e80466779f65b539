"""The demo parser: transformers' own InternVL on Qwen3, and a P-MTP head beside it."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import InternVLConfig, InternVLForConditionalGeneration, Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from vllm_ascend_mtp.reference.parser import tokens

TILE, TOKENS_A_TILE = 56, 4
PAGE_GRID = (2, 4)
# Spelt as in HPD-Parsing's own config.json.
CONFIG: dict[str, Any] = {
    "architectures": ["InternVLChatModel"],
    "model_type": "internvl_chat",
    "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "force_image_size": TILE,
    "downsample_ratio": 0.5,
    "ps_version": "v2",
    "select_layer": -1,
    "dynamic_image_size": True,
    "min_dynamic_patch": 1,
    "max_dynamic_patch": 24,
    "use_thumbnail": True,
    "fork_token_id": tokens.FORK,
    "child_token_id": tokens.CHILD,
    "eos_token_id": tokens.EOS,
    "pad_token_id": tokens.PAD,
    "llm_config": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": len(tokens.IDS),
        "eos_token_id": tokens.EOS,
        "tie_word_embeddings": False,
        "hidden_size": 64,
        "intermediate_size": 128,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000,
    },
    "vision_config": {
        "image_size": TILE,
        "patch_size": 14,
        "hidden_size": 64,
        "intermediate_size": 64,
        "hidden_act": "gelu",
        "norm_type": "layer_norm",
        "layer_norm_eps": 1e-6,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "qkv_bias": True,
        "qk_normalization": False,
        "initializer_factor": 0.1,
    },
}
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Head(nn.Module):
    """P-MTP: from a state and the token that it gave, the state that gives the next token."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        size = config.hidden_size
        self.pre_fc_norm_hidden, self.pre_fc_norm_embedding, self.norm = (
            nn.RMSNorm(size, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = nn.Linear(2 * size, size, bias=False)
        self.mlp = Qwen3MLP(config)

    def forward(self, state: Tensor, embedding: Tensor) -> Tensor:
        both = self.pre_fc_norm_hidden(state), self.pre_fc_norm_embedding(embedding)
        mixed = self.fc(torch.cat(both, dim=-1))
        return self.norm(mixed + self.mlp(mixed))


class Parser(nn.Module):
    def __init__(self, config: dict[str, Any] = CONFIG) -> None:
        super().__init__()
        text, vision = Qwen3Config(**config["llm_config"]), config["vision_config"]
        whole = InternVLForConditionalGeneration(
            InternVLConfig(
                text_config=text,
                vision_config=vision | {"attention_bias": vision["qkv_bias"]},
                tie_word_embeddings=False,
            )
        )
        self.model, self.lm_head, self.head = whole.model, whole.lm_head, Head(text)

    def embed(self, ids: Tensor, tiles: Tensor | None = None) -> Tensor:
        embeddings = self.model.language_model.embed_tokens(ids)
        if tiles is None:
            return embeddings
        features = self.model.get_image_features(tiles).pooler_output
        return embeddings.masked_scatter((ids == tokens.IMAGE)[..., None], features)


def cut_tiles(image: Image.Image, grid: tuple[int, int] = PAGE_GRID) -> Tensor:
    """The tiles of a grid of (columns, rows), row by row, and a thumbnail if there are several."""
    columns, rows = grid
    image = image.convert("RGB")
    whole = np.asarray(image.resize((columns * TILE, rows * TILE)))
    tiles = [tile for row in np.vsplit(whole, rows) for tile in np.hsplit(row, columns)]
    if len(tiles) > 1:
        tiles.append(np.asarray(image.resize((TILE, TILE))))
    pixels = torch.from_numpy(np.stack(tiles)).permute(0, 3, 1, 2).contiguous() / 255
    mean, std = torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD])[..., None, None]
    return (pixels - mean) / std
