"""The demo model's tokens: four special ones, every byte, and the words of its language."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SIZE = 384
BOS, EOS, USER, ASSISTANT = range(4)

_SPECIAL = ["<|begin|>", "<|end|>", "<|user|>", "<|assistant|>"]
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'assistant' %}<|assistant|>{{ message.content }}{{ eos_token }}"
    "{% else %}<|user|>{{ message.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_SPLITTER = pre_tokenizers.ByteLevel(add_prefix_space=False)
_IDS = {token: i for i, token in enumerate(_SPECIAL + sorted(_SPLITTER.alphabet()))}


def ids_of(text: str) -> list[int]:
    """The ids of a text that holds only known words and single bytes."""
    return [_IDS[piece] for piece, _ in _SPLITTER.pre_tokenize_str(text)]


def _add_words(text: str) -> list[int]:
    for piece, _ in _SPLITTER.pre_tokenize_str(text):
        _IDS.setdefault(piece, len(_IDS))
    return ids_of(text)


BYTES = range(len(_SPECIAL), len(_IDS))
# Adjectives open a line, so they alone have no leading space.
ADJECTIVES = [_add_words(word)[0] for word in ("Little", "Old", "Kind", "Merry", "Brave")]
NAMES = _add_words(" Anna Ben Clara David Emma Felix Grace Hugo Iris Jack Kate Leo")
VERBS = _add_words(" gave sent sold")
NUMBERS = _add_words(" two three four five six seven eight nine ten")
GOODS = _add_words(" apples pears plums eggs cakes nuts books hats shells roses coins kites")
PLACES = _add_words(" pond barn mill bridge well gate river tower castle")
REQUEST_WORDS = _add_words(
    "Tell me a counting story about the friends, please.Write one by hand and tell it!What is new?"
)


def build_tokenizer(max_length: int) -> PreTrainedTokenizerFast:
    """A byte-level tokenizer in which a known word is one token and any other is spelt out."""
    unused = {f"<unused{i}>": i for i in range(len(_IDS), SIZE)}
    tokenizer = Tokenizer(models.BPE(_IDS | unused, merges=[], ignore_merges=True))
    tokenizer.pre_tokenizer = _SPLITTER
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_SPECIAL[BOS]} $A", special_tokens=[(_SPECIAL[BOS], BOS)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=_SPECIAL[BOS],
        eos_token=_SPECIAL[EOS],
        pad_token=_SPECIAL[EOS],
        chat_template=_CHAT_TEMPLATE,
        model_max_length=max_length,
    )
