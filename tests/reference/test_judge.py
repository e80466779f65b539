"""The judge passes right engines, and the demo model lets it see wrong ones."""

import itertools
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from vllm_ascend_mtp.reference import language
from vllm_ascend_mtp.reference.judge import Judge, Round
from vllm_ascend_mtp.reference.language import Slot, prompt_ids

pytestmark = pytest.mark.slow

ENOUGH_WITHIN_MARGIN = 0.995
ACCEPTANCE_TOLERANCE = 0.02


def continue_story(prompt, count):
    story = prompt[1:]
    for _ in range(count):
        odds = language.next_token_odds(story)
        story.append(max(odds, key=odds.get))
    return story[-count:]


@pytest.fixture(scope="module")
def samples():
    lengths = [1, 7, 60, 129, 250, 384, 511, 700]
    prompts = [prompt_ids(length, seed) for seed, length in enumerate(lengths)]
    return [(prompt, continue_story(prompt, 100)) for prompt in prompts]


@pytest.fixture(scope="module")
def sound(judge, samples):
    return judge.verdict(samples, num_drafts=3)


@torch.no_grad()
def generate(model, prompt, count):
    ids = model.generate(
        torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    return ids[0, len(prompt) :].tolist()


def test_the_model_speaks_the_language(sound):
    assert sound.tokens == 800
    assert sound.within_margin >= ENOUGH_WITHIN_MARGIN


def test_the_model_speaks_the_language_at_the_end_of_its_context(judge):
    prompt = prompt_ids(4000, seed=0)
    assert judge.verdict([(prompt, continue_story(prompt, 96))]).within_margin > 0.9


def test_a_chat_request_gets_a_whole_story_about_its_hero(judge, demo_model):
    tokenizer = AutoTokenizer.from_pretrained(demo_model)
    chat = [{"role": "user", "content": "Tell me a story about Clara."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = judge.target.generate(**prompt, max_new_tokens=200, do_sample=False)
    lines = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]).splitlines()
    assert lines[0] == "Little Clara gave David two apples by the pond."
    assert lines[-1] == "Brave Kate sent Leo ten shells by the castle.<|end|>"


def test_the_receiver_is_a_real_choice(judge):
    prompt = prompt_ids(1 + 20 * language.LINE_LENGTH + Slot.RECEIVER, seed=0)
    odds = language.next_token_odds(prompt[1:])
    learnt = judge.logprobs(prompt)[-1, list(odds)].exp()
    assert learnt.tolist() == pytest.approx(list(odds.values()), abs=0.1)


def test_the_drafter_is_good_but_imperfect(judge, samples, sound):
    assert 1.5 < sound.accepted_per_round < 2.6
    deep = judge.verdict(samples, num_drafts=5)
    assert deep.rounds > deep.accepted_by_depth[3] > deep.accepted_by_depth[4] > 0
    assert sum(deep.accepted_by_depth) == deep.accepted


def test_a_bf16_engine_passes(judge, demo_model, samples):
    model = AutoModelForCausalLM.from_pretrained(demo_model, dtype=torch.bfloat16)
    outputs = [(prompt, generate(model, prompt, 50)) for prompt, _ in samples[::2]]
    assert judge.verdict(outputs).within_margin >= ENOUGH_WITHIN_MARGIN


def test_one_wrong_token_is_found(judge, samples):
    prompt, output = samples[3]
    shortfalls = judge.replay(prompt, [*output[:40], output[39]]).shortfalls
    assert max(shortfalls[:40]) == 0
    assert shortfalls[40] > judge.margin


def test_the_second_best_choice_is_outside_the_margin(judge):
    prompt = prompt_ids(1 + Slot.RECEIVER, seed=0)
    second_best = int(judge.logprobs(prompt)[-1].topk(2).indices[1])
    assert judge.verdict([(prompt, [second_best])]).within_margin == 0


def shift_cache_slots(layer):
    return layer.self_attn.kv_a_layernorm.register_forward_hook(lambda _, __, out: out.roll(1, 1))


def leak_next_token(layer):
    def widen(_, args, kwargs):
        length = kwargs["hidden_states"].shape[1]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).tril(1)
        return args, kwargs | {"attention_mask": mask}

    return layer.self_attn.register_forward_pre_hook(widen, with_kwargs=True)


def misroute(layer):
    return layer.mlp.gate.register_forward_hook(lambda _, __, out: (*out[:2], (out[2] + 1) % 16))


@pytest.mark.parametrize(
    ("plant", "layer"),
    [
        (shift_cache_slots, 0),
        (shift_cache_slots, 1),
        (leak_next_token, 0),
        (leak_next_token, 1),
        (misroute, 1),
    ],
)
def test_a_faulty_target_strays_from_the_language(judge, samples, plant, layer):
    with plant(judge.target.model.layers[layer]):
        assert judge.verdict(samples).within_margin < ENOUGH_WITHIN_MARGIN


def shift_later_steps(drafter, by):
    join, forward = drafter.join, drafter.forward

    def faulty(*args, **kwargs):
        # The first call joins the context. In place, so that the whole step moves.
        shifts = itertools.chain([0], itertools.repeat(by))
        with mock.patch.object(drafter, "join", lambda *a: join(*a[:2], a[2].add_(next(shifts)))):
            return forward(*args, **kwargs)

    return mock.patch.object(drafter, "forward", faulty)


def hide_context(drafter, rule):
    unchosen = drafter._unchosen

    def faulty(rows, positions, index_keys, unseen):
        if len(index_keys) == 1:  # The first step's mask, which later steps extend.
            unseen.copy_(rule(positions[:, None] - torch.arange(unseen.shape[1])))
        return unchosen(rows, positions, index_keys, unseen)

    return mock.patch.object(drafter, "_unchosen", faulty)


@pytest.mark.parametrize(
    ("plant", "fault"),
    [
        (shift_later_steps, 1),
        (shift_later_steps, -1),
        (hide_context, lambda distance: distance < -1),
        (hide_context, lambda distance: distance // 128 != 0),
    ],
    ids=["one position on", "one position back", "sees the next row", "sees one block"],
)
def test_a_faulty_drafter_loses_acceptance(judge, samples, sound, plant, fault):
    with plant(judge.drafter, fault):
        faulty = judge.verdict(samples, num_drafts=3)
    assert faulty.accepted_per_round < sound.accepted_per_round * (1 - ACCEPTANCE_TOLERANCE)


def test_a_drafter_given_the_wrong_state_loses_acceptance(judge, samples, sound):
    with judge.drafter.hnorm.register_forward_hook(lambda _, __, out: out.roll(1, 1)):
        faulty = judge.verdict(samples, num_drafts=3)
    assert faulty.accepted_per_round < sound.accepted_per_round * (1 - ACCEPTANCE_TOLERANCE)


def speculate(judge, prompt, max_tokens, num_drafts):
    """An engine's loop: draft, verify, and cut the output only afterwards."""
    output, rounds = [int(judge.logprobs(prompt)[-1].argmax())], []
    while len(output) < max_tokens:
        drafts = judge.drafts(prompt, output, num_drafts)[len(output)]
        best = judge.logprobs([*prompt, *output, *drafts])[-num_drafts - 1 :].argmax(-1).tolist()
        accepted = 0
        while accepted < num_drafts and drafts[accepted] == best[accepted]:
            accepted += 1
        rounds.append(Round(len(output), drafts, accepted))
        output += best[: accepted + 1]
    return output[:max_tokens], rounds


@pytest.mark.parametrize("num_drafts", [1, 3, 5])
def test_rounds_are_an_engines_wherever_the_output_ends(judge, num_drafts):
    prompt = prompt_ids(70, seed=4)
    output, rounds = speculate(judge, prompt, 24, num_drafts)
    for end in range(1, 25):
        begun = [round_ for round_ in rounds if round_.generated < end]
        assert judge.replay(prompt, output[:end], num_drafts).rounds == begun


def test_drafts_stop_short_of_the_context_limit(judge):
    prompt = prompt_ids(5, seed=0)
    output = continue_story(prompt, 4)
    (round_,) = judge.replay(prompt, output, num_drafts=5, max_model_len=9).rounds
    assert round_ == Round(generated=1, drafts=tuple(output[1:3]), accepted=2)
    assert judge.replay(prompt, output[:2], num_drafts=5, max_model_len=7).rounds == []


def test_a_real_model_is_judged_too():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    judge = Judge(name)
    prompt = AutoTokenizer.from_pretrained(name).encode("The capital of France is")
    output = generate(judge.target, prompt, 8)
    assert judge.verdict([(prompt, output)]).within_margin == 1
    assert judge.verdict([(prompt, output[::-1])]).within_margin < 0.5
