"""The hybrid demos, and what the judge sees when an engine mishandles their states."""

import json
import random
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.demo_checkpoint import derived, trained
from tests.reference.hybrid_engine import RECURRENT_LAYERS, Engine, round_inputs_to_int8
from vllm_ascend_mtp import cli
from vllm_ascend_mtp.reference.hybrid import language
from vllm_ascend_mtp.reference.hybrid.oracle import TextOracle
from vllm_ascend_mtp.reference.hybrid.tokens import CHILD, FORK
from vllm_ascend_mtp.reference.judge import Judge
from vllm_ascend_mtp.reference.language import CHOICES, LINE_LENGTH, Slot, prompt_ids
from vllm_ascend_mtp.reference.quantize import DESCRIPTION, dequantize
from vllm_ascend_mtp.reference.vocabulary import BOS, EOS, NAMES
from vllm_ascend_mtp.tools.demo.hybrid import training

pytestmark = pytest.mark.slow


def likeliest(story, rules=language.TARGET_RULES):
    odds = language.next_token_odds(story, rules)
    return max(odds, key=odds.get)


def continued(prompt, count, rules=language.TARGET_RULES, ends=()):
    """What the language says, with no model."""
    output = []
    while len(output) < count and not set(output[-1:]) & set(ends):
        output.append(likeliest([*prompt[1:], *output], rules))
    return output


@pytest.fixture(scope="module")
def judge():
    return Judge(trained("qwen3.5"))


@pytest.fixture(scope="module")
def samples():
    prompts = [prompt_ids(length, seed=length) for length in (1, 30, 200, 700)]
    return [(prompt, continued(prompt, 68)) for prompt in prompts]


@pytest.fixture(scope="module")
def sound(judge, samples):
    return judge.verdict(samples, num_drafts=3)


def test_the_model_speaks_the_language_with_room_to_spare(judge, sound):
    assert sound.worst_shortfall == 0
    story = language.random_story(1500, random.Random(1))
    top = judge.logprobs([BOS, *story]).topk(2)
    assert top.indices[:, 0].tolist() == [likeliest(story[:n]) for n in range(len(story) + 1)]
    assert (top.values[:, 0] - top.values[:, 1]).min() > 3 * judge.margin


def test_the_models_own_text_passes(judge):
    engine = Engine(judge.target, [prompt_ids(40, seed) for seed in range(2)]).run(22)
    assert judge.verdict(engine.samples).within_margin == 1


def test_a_chat_gets_a_story(judge):
    tokenizer = AutoTokenizer.from_pretrained(trained("qwen3.5"))
    chat = [{"role": "user", "content": "Tell me a story."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    ((_, output),) = Engine(judge.target, [prompt]).run(2 * LINE_LENGTH - 1).samples
    assert tokenizer.decode(output).splitlines() == [
        "Little Anna gave Ben two apples by the pond.",
        "Old Ben sent Clara three pears by the barn.",
    ]


def test_the_drafter_follows_its_own_rules_at_every_depth(judge, samples):
    prompt, output = samples[-1]
    for generated, drafts in judge.drafts(prompt, output, num_drafts=7).items():
        assert list(drafts) == continued(prompt + output[:generated], 7, language.DRAFTER_RULES)


def test_every_count_of_drafts_is_accepted_often(judge, samples):
    rounds = [round_ for sample in samples for round_ in judge.replay(*sample, 3).rounds]
    counts = Counter(round_.accepted for round_ in rounds)
    assert min(counts[accepted] for accepted in range(4)) > 0.08 * len(rounds), counts


def test_draft_steps_at_the_wrong_position_lower_acceptance(judge, samples, sound, monkeypatch):
    step = judge.drafter._step

    def late_after_the_first_pass(tokens, states, positions, seen, cache):
        return step(tokens, states, positions + (cache.get_seq_length() > 0), seen, cache)

    monkeypatch.setattr(judge.drafter, "_step", late_after_the_first_pass)
    assert judge.verdict(samples, 3).accepted_per_round < 0.95 * sound.accepted_per_round


@pytest.fixture(scope="module")
def timeline(judge):
    """One request's engine after each token of a line, and one more at either end."""
    engines = [Engine(judge.target, [prompt_ids(140, seed=0)])]
    for _ in range(LINE_LENGTH + 1):
        engines.append(engines[-1].copy().step())
    return engines


@pytest.fixture(scope="module")
def wrong_engines(judge, timeline):
    """For each fault, the engines to take states from in place of `timeline[1:-1]`."""

    def after_a_rejected_draft(engine):
        engine, token = engine.copy(), int(engine.unread)
        words = next((words for words in CHOICES.values() if token in words[1:]), NAMES)
        engine.unread = torch.tensor([[words[0]]])
        return engine.step()

    stranger = Engine(judge.target, [prompt_ids(30, seed=1)])
    return {
        "one token late": timeline[:-2],
        "with a rejected draft": [after_a_rejected_draft(engine) for engine in timeline[1:-1]],
        "another request's": [stranger] * LINE_LENGTH,
        "lost": [None] * LINE_LENGTH,
    }


def failures(judge, timeline, sources, kind, layers):
    """In how many of a line's 11 places one wrong state gives a wrong token among the next four."""
    failed = 0
    for engine, source in zip(timeline[1:-1], sources, strict=True):
        engine = engine.copy()
        for layer in layers:
            engine.held(kind, layer)[:] = source.held(kind, layer) if source else 0
        failed += judge.verdict(engine.run(4).samples).within_margin < 1
    return failed


@pytest.mark.parametrize(
    "fault", ["one token late", "with a rejected draft", "another request's", "lost"]
)
@pytest.mark.parametrize(
    ("kind", "layers"), [("recurrent", [0]), ("recurrent", [1]), ("conv", RECURRENT_LAYERS)]
)
def test_a_wrong_state_fails_at_once(judge, timeline, wrong_engines, fault, kind, layers):
    # Another request is in the same place in its line once in 11 times.
    found = failures(judge, timeline, wrong_engines[fault], kind, layers)
    print(kind, layers, fault, found)
    assert found >= LINE_LENGTH - 1


def test_the_full_attention_layer_matters(judge, samples):
    values = judge.target.model.layers[-1].self_attn.v_proj
    with values.register_forward_hook(lambda _, __, out: out.roll(1, 1)):
        assert judge.verdict(samples).within_margin < 0.95


@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3-next"])
def test_a_family_with_experts_is_the_same_function_but_only_if_routed_rightly(judge, family):
    other, prompt = Judge(derived(family)), prompt_ids(150, seed=2)
    sample = prompt, continued(prompt, 33)
    torch.testing.assert_close(other.logprobs(prompt), judge.logprobs(prompt), atol=1e-3, rtol=0)
    assert other.drafts(*sample, 3) == judge.drafts(*sample, 3)
    for layer in other.target.model.layers:
        with layer.mlp.gate.register_forward_hook(lambda _, __, out: (*out[:2], (out[2] + 1) % 16)):
            assert other.verdict([sample]).within_margin < 0.95


@pytest.mark.parametrize(
    ("family", "kind"),
    [("qwen3.5", "W8A8"), ("qwen3-next", "W8A8_DYNAMIC"), ("qwen3.5-moe", "W8A8")],
)
def test_an_engine_in_int8_and_bf16_with_a_bf16_state_passes(tmp_path, family, kind):
    quantized = derived(family, kind)
    dequantize(quantized, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    round_inputs_to_int8(model, quantized)
    engine = Engine(model, [prompt := prompt_ids(150, seed=3)])
    for _ in range(2 * LINE_LENGTH):
        for state in (engine.held("recurrent", layer) for layer in RECURRENT_LAYERS):
            state[:] = state.bfloat16()
        engine.step()
    assert engine.samples == [(prompt, continued(prompt, 2 * LINE_LENGTH + 1))]
    assert Judge(tmp_path).verdict(engine.samples, num_drafts=3).accepted_per_round > 1


def test_the_layers_that_modelslim_quantizes_are_quantized():
    description = json.loads((derived("qwen3.5", "W8A8") / DESCRIPTION).read_text())
    recurrent = "model.language_model.layers.0.linear_attn"
    expected = {
        **{f"{recurrent}.in_proj_{part}": "W8A8" for part in ("qkv", "z")},
        **{f"{recurrent}.{part}": "FLOAT" for part in ("in_proj_a", "conv1d", "out_proj")},
        "model.language_model.layers.0.mlp.up_proj": "W8A8_DYNAMIC",
        "mtp.layers.0.self_attn.q_proj": "W8A8",
        "mtp.fc": "FLOAT",
    }
    assert {layer: description[f"{layer}.weight"] for layer in expected} == expected


@pytest.fixture(scope="module")
def oracle():
    return TextOracle(derived("qwen3.5-parser"))


def test_the_oracle_merges_what_the_language_says_of_each_branch(oracle):
    page = language.page_ids(lines=30, seed=3)
    parse, expected = oracle.parse(page, max_tokens=35), []
    root = continued(page, 35, ends=[EOS])
    for index, token in enumerate(root):
        start = [*page, *root[:index], CHILD]
        expected += [CHILD, *continued(start, 35, ends=[EOS])] if token == FORK else [token]
    assert parse.merged == expected
    assert parse.text.count("<CHILD>") == len(parse.children) == 3
    assert parse.margin > 3 * oracle.judge.margin


def test_a_child_recalls_the_far_end_of_the_page_through_the_state(oracle):
    """No attention head reads places, and this one lies more than a cache block back."""
    goods, places = CHOICES[Slot.GOODS], CHOICES[Slot.PLACE]
    page = language.page_ids(lines=30, seed=0)
    page[1 + Slot.GOODS :: LINE_LENGTH] = [goods[0]] + [goods[1]] * 29
    page[-1] = CHILD
    line = page[1 : 1 + Slot.PLACE]
    for index in 0, 3:
        page[1 + Slot.PLACE] = places[index]
        assert oracle.judge.logprobs(page + line)[-1].argmax() == places[index + 2]


def test_training_is_seeded():
    first, second = (training.train(2, ((2, 20),)).checkpoint_tensors() for _ in range(2))
    assert all(tensor.equal(second[name]) for name, tensor in first.items())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--chat", "glm"], "--chat is for the DeepSeek and GLM demos"),
        (["--base", "qwen3.5-parser"], "is not the demo model of the qwen3.5 family"),
    ],
)
def test_flags_that_do_not_fit_a_hybrid_are_refused(tmp_path, capsys, flags, cause):
    flags = [str(derived(flag)) if flag.startswith("qwen") else flag for flag in flags]
    assert cli.main(["demo-model", str(tmp_path / "new"), "--family", "qwen3-next", *flags]) == 1
    assert cause in capsys.readouterr().err
