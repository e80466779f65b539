"""The demo parser's tokenizer: ChatML, InternVL's image tokens, every byte and a page's words."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from vllm_ascend_mtp.reference.parser import pages

FORKED_PROMPT, PLAIN_PROMPT = "document parsing with fork.", "document parsing."
# Spelt out byte by byte, this is long enough for the first cache block to end inside the image.
_SYSTEM = (
    "You read a form, name its fields from the top down, and spell out what each of them holds."
)
_CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n" + _SYSTEM + "<|im_end|>\n"
    "{% endif %}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>"]
# As in HPD-Parsing, the markers are not special, so that they stay in the text.
_ADDED = [*map(pages.box, range(pages.FIELDS)), "<BLOCK>", "<FORK>", "<CHILD>"]
_WORDS = [
    *pages.COLOURS,
    *(f"Ġ{part}" for pair in pages.WORDS.items() for part in pair),
    *("assistant", "document", "Ġparsing", "Ġwith", "Ġfork"),
]
_ORDINARY = sorted(pre_tokenizers.ByteLevel.alphabet()) + _WORDS

IDS = {token.replace("Ġ", " "): i for i, token in enumerate(_ORDINARY + _SPECIAL + _ADDED)}
PAD, EOS, IMAGE = IDS["<|endoftext|>"], IDS["<|im_end|>"], IDS["<IMG_CONTEXT>"]
BLOCK, FORK, CHILD = IDS["<BLOCK>"], IDS["<FORK>"], IDS["<CHILD>"]
BOXES = [IDS[pages.box(field)] for field in range(pages.FIELDS)]


def build_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {token: i for i, token in enumerate(_ORDINARY)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(_ADDED)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=_CHAT_TEMPLATE,
    )


def prompt_ids(tokenizer: PreTrainedTokenizerFast, prompt: str, image_tokens: int) -> list[int]:
    """A chat of one image and then `prompt`, as the model sees it."""
    content = f"<img>{'<IMG_CONTEXT>' * image_tokens}</img>\n{prompt}"
    chat = [{"role": "user", "content": content}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(str(text))
