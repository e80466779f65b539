import random
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from vllm_ascend_mtp.reference import language, vocabulary
from vllm_ascend_mtp.reference.language import LINE_LENGTH, LINES_BACK, prompt_ids


@pytest.fixture(scope="module")
def tokenizer(untrained_model):
    return AutoTokenizer.from_pretrained(untrained_model)


@pytest.mark.parametrize("length", [1, 2, 11, 12, 128, 700])
def test_a_prompt_has_the_length_asked_for(length):
    assert len(prompt_ids(length, seed=1)) == length


def test_a_prompt_follows_from_its_seed():
    assert prompt_ids(50, seed=1) == prompt_ids(300, seed=1)[:50] != prompt_ids(50, seed=2)


def test_an_empty_prompt_is_refused():
    with pytest.raises(ValueError, match="at least one token"):
        prompt_ids(0, seed=1)


@pytest.mark.parametrize(("slot", "lines_back"), LINES_BACK.items())
def test_a_word_depends_on_the_line_that_its_rule_names(slot, lines_back):
    story = language.random_story(50 * LINE_LENGTH + slot, random.Random(0))
    outcomes = set()
    for word in language.CHOICES[slot]:
        story[-lines_back * LINE_LENGTH] = word
        outcomes |= set(language.next_token_odds(story))
    assert outcomes == set(language.CHOICES[slot])


def test_each_word_of_the_language_is_one_token(tokenizer):
    ids = prompt_ids(2000, seed=3)
    assert tokenizer.encode(tokenizer.decode(ids[1:])) == ids
    assert len(tokenizer) == vocabulary.SIZE


@pytest.mark.parametrize("text", ['{"a": [1, 2.5]}', "héllo 世界 🙂", " \t\r\n\0 . 's Annabel"])
def test_any_text_survives_the_tokenizer(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_the_chat_template_matches_the_training_requests(tokenizer):
    chat = [{"role": "user", "content": "Tell Ben"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    text = vocabulary.ids_of("Tell Ben")
    assert ids == [vocabulary.BOS, vocabulary.USER, *text, vocabulary.ASSISTANT]


def test_a_json_grammar_accepts_the_tokenizers_spelling(tokenizer):
    import xgrammar

    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    matcher = xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(info).compile_builtin_json_grammar())
    ids = tokenizer.encode('{"to": " Anna é", "n": 12}', add_special_tokens=False)
    assert all(matcher.accept_token(token) for token in [*ids, vocabulary.EOS])


@pytest.mark.slow
def test_the_reference_imports_neither_vllm_nor_the_plugin():
    script = """
import sys, vllm_ascend_mtp
before = set(sys.modules)
from vllm_ascend_mtp.tools.demo import checkpoint
from vllm_ascend_mtp.reference import judge
from vllm_ascend_mtp.tools.demo import training
loaded = [name for name in sys.modules.keys() - before if name.startswith("vllm")]
own = "vllm_ascend_mtp.reference", "vllm_ascend_mtp.tools.demo"
print([name for name in loaded if not name.startswith(own) and name != "vllm_ascend_mtp.tools"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
