"""An untrained DeepSeek-V3 with an MTP layer, and a vocabulary that holds the tests' token ids.

Each token mostly decides the next, for the target and the drafter alike, so many drafts are
accepted. The context decides the rest.
"""

import json
from itertools import islice, product
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from vllm_ascend_mtp.reference import vocabulary
from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint
from vllm_ascend_mtp.tools.demo.model import CONFIG, DemoModel

# Logits that every position adds, so that a random JSON value soon ends.
FAVOURED = {'"': 5.5, "}": 4.0, "]": 4.0, ",": 2.0}


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """The demo's, and then made-up words, each without and with a leading space."""
    plain = vocabulary.build_tokenizer(CONFIG["max_position_embeddings"])
    description = json.loads(plain.backend_tokenizer.to_str())
    ids = description["model"]["vocab"]
    words = product("qxjc", *["bdfgklmnprstvz", "aeiou"] * 2)
    forms = (space + "".join(letters) for letters in words for space in ("", "\u0120"))
    for form in islice(forms, size - len(ids)):
        ids[form] = len(ids)
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(description)),
        chat_template=plain.chat_template,
        **plain.special_tokens_map,
    )


def write(folder: Path, size: int) -> None:
    torch.manual_seed(0)
    width, tensors = CONFIG["hidden_size"], {}
    embeddings, head = torch.randn(size, width), 2 * torch.randn(size, width) / width**0.5
    embeddings[:, 0], head[:, 0] = 1, 0
    # Greedy text is made of words with spaces between them.
    head[: vocabulary.SIZE] /= 4
    head[vocabulary.SIZE :: 2] /= 4
    for character, logit in FAVOURED.items():
        head[vocabulary.ids_of(character), 0] = logit
    for name, tensor in DemoModel().checkpoint_tensors().items():
        if name.endswith("embed_tokens.weight"):
            tensors[name] = embeddings
        elif name.endswith("head.weight"):
            tensors[name] = head
        elif name.endswith("eh_proj.weight"):
            tensors[name] = torch.eye(width, 2 * width)
        elif tensor.dim() == 1:
            tensors[name] = torch.full_like(tensor, "norm" in name)
        else:
            tensors[name] = 0.3 * torch.randn(tensor.shape) / tensor.shape[-1] ** 0.5
    folder.mkdir()
    Checkpoint(CONFIG | {"vocab_size": size}, tensors, _tokenizer(size)).write(folder)
