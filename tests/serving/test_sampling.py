"""Every sampling feature with MTP, each against the fp32 model's own distribution."""

import json
import operator
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoTokenizer

from tests.harness.server import simulating
from tests.harness.trial import check_decoding_stays_in_graphs
from vllm_ascend_mtp.reference.language import prompt_ids

PROMPT = prompt_ids(90, seed=5)
HOT = 2.0


@pytest.fixture(scope="module")
def tokenizer(demo_model):
    return AutoTokenizer.from_pretrained(demo_model)


@pytest.fixture(scope="module")
def greedy(server):
    return server.generate(PROMPT, 60)


def reference_logits(judge, output, prompt=PROMPT):
    with torch.no_grad():
        return judge.target(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]


def assert_each_is_nearly_best(judge, logits, output):
    shortfall = logits.amax(-1) - logits[range(len(output)), output]
    assert shortfall.max() <= judge.margin


def draw(server, seeds, length=40, **options):
    with ThreadPoolExecutor(7) as pool:
        return list(pool.map(lambda s: server.generate(PROMPT, length, seed=s, **options), seeds))


def quantiles(judge, outputs):
    """Where each real choice falls in the reference distribution: uniform if drawn from it."""
    rng, found = np.random.default_rng(0), []
    for output in outputs:
        probs = reference_logits(judge, output).softmax(-1)
        own = probs[range(len(output)), output]
        better = (probs * (probs > own[:, None])).sum(-1)
        quantile = better.numpy() + own.numpy() * rng.random(len(output))
        found += quantile[probs.amax(-1).numpy() < 0.9].tolist()
    assert len(found) > 300
    return np.array(found)


def test_mtp_leaves_the_distribution_as_it_is(server, server_without_mtp, judge):
    accepted = server.metric("spec_decode_num_accepted_tokens_total")
    ours = quantiles(judge, draw(server, range(60), 66, temperature=1))
    assert server.metric("spec_decode_num_accepted_tokens_total") - accepted > 1000
    plain = quantiles(judge, draw(server_without_mtp, range(1000, 1060), 66, temperature=1))
    assert stats.ks_2samp(ours, plain).pvalue > 0.01
    assert stats.kstest(ours, "uniform").pvalue > 0.01
    # The test has the power to see a sampler that favours the likeliest token, as drafts do.
    too_greedy = quantiles(judge, draw(server, range(60), 66, temperature=0.5))
    assert stats.ks_2samp(too_greedy, plain).pvalue < 0.001


def test_a_seed_fixes_the_draw(server):
    first, other = (server.generate(PROMPT, 40, temperature=1, seed=seed) for seed in (3, 4))
    assert server.generate(PROMPT, 40, temperature=1, seed=3) == first
    assert other != first


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 9, "presence_penalty": 1}])
def test_drafts_leave_the_tokens_of_a_seed_as_they_are(server, server_without_mtp, options):
    drafted, plain = (
        draw(running, range(14), 8, temperature=HOT, **options)
        for running in (server, server_without_mtp)
    )
    assert len(set(map(tuple, plain))) > 1
    assert sum(map(operator.eq, drafted, plain)) >= 8  # Of 14: rounding may part a draw.


def test_extras_give_the_same_in_the_graph_and_around_it(server):
    """A bad word, here one that never comes up, takes all of a step's extras out of the graph."""

    def reply(**more):
        options = {"temperature": 1, "top_p": 0.9, "seed": 4, "max_tokens": 40, "ignore_eos": True}
        options |= {"frequency_penalty": 1, "repetition_penalty": 1.2, "logit_bias": {7: 2}}
        options |= {"logprobs": True, "top_logprobs": 3, "cache_salt": str(len(more))}
        messages = [{"role": "user", "content": "Tell me a story about Anna."}]
        (before,) = server.rpc("step_ledger")
        answer = server.post("/v1/chat/completions", messages=messages, **options, **more).json()
        (after,) = server.rpc("step_ledger")
        # Not the top tokens' names, since equal logits come in any order.
        found = [
            (entry["token"], entry["logprob"], [top["logprob"] for top in entry["top_logprobs"]])
            for entry in answer["choices"][0]["logprobs"]["content"]
        ]
        return found, simulating() and after["launches"] - before["launches"]

    (inside, few), (outside, many) = reply(), reply(bad_words=["zq zq zq zq"])
    assert inside == outside
    assert not simulating() or 5 * few < many


def test_logprobs_alone_take_no_penalty_from_the_last_request(server):
    plain = server.generate(PROMPT[:9], 20)
    assert set(server.generate(PROMPT[:9], 20, allowed_token_ids=[7], presence_penalty=2)) == {7}
    assert server.generate(PROMPT[:9], 20, logprobs=1) == plain


def test_greedy_requests_stay_greedy_beside_random_ones(server, judge):
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda t: server.generate(PROMPT, 60, temperature=t), [0, HOT] * 3))
    for output in outputs[::2]:
        assert_each_is_nearly_best(judge, reference_logits(judge, output), output)


def keeps_top_k(logits):
    return logits.topk(2).values[:, -1]


def keeps_top_p(logits):
    ordered = logits.sort(descending=True).values
    mass_before = (ordered / HOT).softmax(-1).cumsum(-1).roll(1, -1)
    mass_before[:, 0] = 0
    return ordered.masked_fill(mass_before > 0.52, torch.inf).amin(-1)


def keeps_min_p(logits):
    return logits.amax(-1) + HOT * np.log(0.3)


@pytest.mark.parametrize(
    ("option", "lowest_kept"),
    [({"top_k": 2}, keeps_top_k), ({"top_p": 0.5}, keeps_top_p), ({"min_p": 0.3}, keeps_min_p)],
)
def test_truncation_keeps_only_its_tokens(server, judge, option, lowest_kept):
    def outside(output):
        logits = reference_logits(judge, output)
        own = logits[range(len(output)), output]
        return int((own < lowest_kept(logits) - judge.margin).sum())

    truncated = draw(server, range(6), temperature=HOT, **option)
    assert sum(map(outside, truncated)) == 0
    assert len(set(map(tuple, truncated))) > 1
    assert sum(map(outside, draw(server, range(6), temperature=HOT))) > 0


def test_penalties_count_accepted_drafts(server, judge, greedy):
    options = {"frequency_penalty": 2.0, "presence_penalty": 1.5, "repetition_penalty": 1.3}
    output = server.generate(PROMPT, 80, **options)
    logits = reference_logits(judge, output)
    for step, row in enumerate(logits):
        seen = list(set(PROMPT + output[:step]))
        row[seen] = torch.where(row[seen] > 0, row[seen] / 1.3, row[seen] * 1.3)
        for token, count in Counter(output[:step]).items():
            row[token] -= 2.0 * count + 1.5
    assert_each_is_nearly_best(judge, logits, output)
    assert output[:60] != greedy


def test_logit_bias_shifts_every_position(server, judge, greedy):
    """The ban leads into text so unlike the stories that any bf16 model may miss the margin.

    So the judge follows up to the ban's first effect, and the unbiased logprobs check the rest.
    """
    common = Counter(greedy).most_common(1)[0][0]
    options = {"logit_bias": {common: -100}, "logprobs": 2, "return_tokens_as_token_ids": True}
    (choice,) = server.choices(PROMPT, 60, **options)
    output, banned = choice["token_ids"], f"token_id:{common}"
    judged = output[: greedy.index(common) + 1]
    logits = reference_logits(judge, judged)
    logits[:, common] -= 100
    assert_each_is_nearly_best(judge, logits, judged)
    tops = choice["logprobs"]["top_logprobs"]
    assert sum(max(top, key=top.get) == banned for top in tops) > 1
    others = [max(value for name, value in top.items() if name != banned) for top in tops]
    assert (common in output, choice["logprobs"]["token_logprobs"]) == (False, others)


def test_only_allowed_tokens_appear(server, greedy):
    allowed = sorted(set(greedy))[::2]
    assert set(server.generate(PROMPT, 40, allowed_token_ids=allowed)) <= set(allowed)


def test_a_bad_word_of_two_tokens_is_banned(server):
    def story(**options):
        messages = [{"role": "user", "content": "Tell me a story about Anna."}]
        request = {"messages": messages, "temperature": 0, "max_tokens": 60} | options
        return server.post("/v1/chat/completions", **request).json()["choices"][0]["message"]

    assert "Old Ben" in story()["content"]
    censored = story(bad_words=["Old Ben"])["content"]
    assert "Old " in censored
    assert "Old Ben" not in censored


def test_logprobs_belong_to_their_tokens(server, judge):
    options = {"logprobs": 3, "return_tokens_as_token_ids": True, "temperature": 1, "seed": 1}
    with ThreadPoolExecutor(3) as pool:
        prompts = [PROMPT, PROMPT[:40], PROMPT[:3]]
        choices = list(pool.map(lambda prompt: server.choices(prompt, 50, **options)[0], prompts))
    for prompt, choice in zip(prompts, choices, strict=True):
        output, reported = choice["token_ids"], choice["logprobs"]
        expected = reference_logits(judge, output, prompt).log_softmax(-1)
        own = expected[range(len(output)), output].tolist()
        assert reported["token_logprobs"] == pytest.approx(own, abs=judge.margin)
        best = [max(top.values()) for top in reported["top_logprobs"]]
        assert best == pytest.approx(expected.amax(-1).tolist(), abs=judge.margin)


def test_prompt_logprobs_span_chunks(server, judge):
    prompt = prompt_ids(129, seed=8)
    reported = server.choices(prompt, 5, prompt_logprobs=0)[0]["prompt_logprobs"][1:]
    expected = judge.logprobs(prompt)[range(128), prompt[1:]].tolist()
    found = [
        entry[str(token)]["logprob"] for entry, token in zip(reported, prompt[1:], strict=True)
    ]
    # In a random story bf16 now and then sends an unlikely token to another expert.
    pairs = zip(found, expected, strict=True)
    assert sum(one != pytest.approx(other, abs=judge.margin, rel=0.05) for one, other in pairs) <= 2
    assert found == pytest.approx(expected, abs=judge.margin, rel=0.2)


def test_a_stop_token_ends_the_output_at_any_place_in_a_draft(server, greedy):
    for token in dict.fromkeys(greedy[1:10]):
        (choice,) = server.choices(PROMPT, 60, stop_token_ids=[token])
        assert choice["token_ids"] == greedy[: greedy.index(token) + 1]
        assert choice["finish_reason"] == "stop"


def test_a_stop_string_ends_the_text(server, tokenizer, greedy):
    (choice,) = server.choices(PROMPT, 60, stop=[" by the"])
    assert choice["text"] == tokenizer.decode(greedy).partition(" by the")[0]


def test_min_tokens_holds_a_stop_token_back(server, greedy):
    output = server.generate(PROMPT, 60, stop_token_ids=[greedy[5]], min_tokens=20)
    assert len(output) >= 20
    assert greedy[5] not in output[:20]


def test_structured_output_follows_its_grammar_beside_free_requests(server, judge):
    pattern = r"(Old (Anna|Ben) gave Clara (two|three) pears by the barn\.\n){3}"
    schema = {
        "type": "object",
        "properties": {"giver": {"enum": ["Anna", "Ben"]}, "kind": {"type": "boolean"}},
        "required": ["giver", "kind"],
        "additionalProperties": False,
    }

    def constrained(temperature, **grammar):
        options = {"structured_outputs": grammar, "temperature": temperature, "seed": 2}
        return server.choices(PROMPT, 400, ignore_eos=False, **options)[0]["text"]

    with ThreadPoolExecutor(4) as pool:
        texts = [pool.submit(constrained, temperature, regex=pattern) for temperature in (0, 1)]
        record = pool.submit(constrained, 1, json=schema, whitespace_pattern="")
        free = pool.submit(server.generate, PROMPT, 80)
    assert all(re.fullmatch(pattern, text.result()) for text in texts)
    assert json.loads(record.result())["giver"] in ("Anna", "Ben")
    assert_each_is_nearly_best(judge, reference_logits(judge, free.result()), free.result())


def test_every_step_of_a_grammar_counts_as_a_wait_even_after_its_end(server):
    def steps_that_did_not_wait():
        server.choices(PROMPT[:5], 40, ignore_eos=False, structured_outputs={"regex": "[0-9]{6}"})
        (ledger,) = server.rpc("step_ledger")
        return ledger["all_steps"] - ledger["grammar_waits"]

    assert len({steps_that_did_not_wait() for _ in range(4)}) == 1


BAD_REQUESTS = [
    {"prompt": [10**6]},
    {"prompt": [-1]},
    {"prompt": []},
    {"prompt": [5] * 2000},
    {"max_tokens": 0},
    {"temperature": -1},
    {"top_p": 0},
    {"logprobs": 5000},
    {"logit_bias": {10**6: 1}},
    {"allowed_token_ids": [10**6]},
    {"allowed_token_ids": [5] * 2000},
    {"stop_token_ids": [10**6], "min_tokens": 2},
    {"stop_token_ids": list(range(200)), "min_tokens": 2},
    {"seed": 2**70},
    {"structured_outputs": {"regex": "("}},
]


def test_a_bad_request_gets_a_400_and_disturbs_no_other(server, judge):
    with ThreadPoolExecutor(1) as pool:
        good = pool.submit(server.generate, PROMPT, 300)
        for bad in BAD_REQUESTS:
            reply = server.post("/v1/completions", **{"prompt": PROMPT, "max_tokens": 5} | bad)
            assert reply.status_code == 400, (str(bad)[:80], reply.text)
    assert judge.verdict([(PROMPT, good.result())]).within_margin >= 0.995


def test_no_sampling_feature_left_the_graphs_or_waited(server, server_without_mtp):
    everything = {"temperature": 1, "top_k": 5, "frequency_penalty": 1, "logprobs": 2}
    for running in server, server_without_mtp:
        (before,) = running.rpc("step_ledger")
        running.generate(PROMPT, 90, logit_bias={7: 1}, min_tokens=5, **everything)
        (after,) = running.rpc("step_ledger")
        check_decoding_stays_in_graphs(running)
        steps = after["decode_steps"] - before["decode_steps"]
        assert not simulating() or after["launches"] - before["launches"] <= 12 * steps
