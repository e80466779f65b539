"""The hybrid demos' tokens: the storyteller's, with markers in place of its last unused ones."""

import json

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from vllm_ascend_mtp.reference import vocabulary

_VISION = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
# These are not special, so that they stay in the text.
_PARSING = "<PARSE>", "<FORK>", "<CHILD>"
_MARKERS = *_VISION, *_PARSING
_IDS = range(vocabulary.SIZE - len(_MARKERS), vocabulary.SIZE)
VISION_START, VISION_END, IMAGE, VIDEO, PARSE, FORK, CHILD = _IDS


def build_tokenizer(max_length: int) -> PreTrainedTokenizerFast:
    plain = vocabulary.build_tokenizer(max_length)
    description = json.loads(plain.backend_tokenizer.to_str())
    ids = description["model"]["vocab"]
    for marker, token in zip(_MARKERS, _IDS, strict=True):
        ids[marker] = ids.pop(f"<unused{token}>")
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_special_tokens(list(_VISION))
    tokenizer.add_tokens(list(_PARSING))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=plain.chat_template,
        model_max_length=max_length,
        **plain.special_tokens_map,
    )
