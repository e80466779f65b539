"""Mixed requests from many clients. `make soak` sends 5,000, and the suite a few hundred."""

import os
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from tqdm import tqdm

from tests.harness.server import Server, mtp
from tests.harness.trial import MAX_LENGTH, check_decoding_stays_in_graphs
from tests.transfer.pair import Routed, Side, ask, check_no_block_is_held, together
from vllm_ascend_mtp.reference.language import prompt_ids

REQUESTS, CLIENTS, PROMPTS = int(os.environ.get("SOAK_REQUESTS", 300)), 64, 300
ROUNDS = 5
MEGABYTE = 1 << 20
# Too few blocks for a full batch, so that requests are preempted.
CROWDED = (
    *("--max-model-len", MAX_LENGTH, "--max-num-seqs", 24, "--max-num-batched-tokens", 512),
    *("--long-prefill-token-threshold", 0, "--block-size", 16, "--num-gpu-blocks-override", 80),
    *("--compilation-config", '{"decode_cudagraph_capture_request_sizes": [4, 12]}'),
)
GRAMMAR = r"( two| three) (apples|pears)\."
BAD = (
    {"max_tokens": 10 * MAX_LENGTH},
    {"temperature": -1},
    {"logit_bias": {"100000": 1}},
    {"structured_outputs": {"regex": "("}},
)


def send(front, number):
    """What kind of request it was and, if its text can be judged, its prompt and output."""
    rng = random.Random(number)
    seed = rng.randrange(PROMPTS)
    prompt, max_tokens = prompt_ids(1 + seed * 7 % 120, seed), 1 + seed % 48
    kind = rng.choices(["ordinary", "disconnect", "bad", "grammar"], [76, 8, 8, 8])[0]
    if kind == "ordinary":
        output = front.generate(prompt, max_tokens)
        assert len(output) == max_tokens
        return kind, (tuple(prompt), tuple(output))
    if kind == "bad":
        reply = ask(front, prompt, **rng.choice(BAD))
        assert reply.status_code == 400, reply.text
    elif kind == "grammar":
        reply = ask(front, prompt, ignore_eos=False, structured_outputs={"regex": GRAMMAR})
        assert re.fullmatch(GRAMMAR, reply.json()["choices"][0]["text"]), reply.text
    else:
        hang_up(front, prompt, rng)
    return kind, None


def hang_up(front, prompt, rng):
    """While the request waits, or after its first tokens."""
    body = {"prompt": prompt, "max_tokens": 200, "ignore_eos": True, "stream": True}
    patience = rng.choice([0.05, 600])
    try:
        with requests.post(
            f"{front.url}/v1/completions", json=body, stream=True, timeout=(60, patience)
        ) as reply:
            next(reply.iter_lines())
    except (requests.Timeout, requests.ConnectionError):
        assert patience < 1


def overfill(front):
    """Behind a slow prefill server, short requests may end before they crowd the cache.

    These take one step to arrive and dozens to decode, and together need 2.4 times the cache.
    """
    jobs = [(prompt_ids(8, number % 4), 176) for number in range(16)]
    samples = front.generate_all(jobs, clients=len(jobs))
    return {(tuple(prompt), tuple(output)) for prompt, output in samples}


def memory(servers):
    check_no_block_is_held(*servers)
    host = sum(process.memory_info().rss for each in servers for process in each.processes())
    ranks = [rank for each in servers for rank in each.ask_every_rank("memory")]
    return host, sum(rank["allocated"] for rank in ranks)


def soak(front, servers, judge, ranks=1):
    kinds, samples, usage = Counter(), overfill(front), []
    assert servers[-1].metric("num_preemptions_total") > 0
    with ThreadPoolExecutor(CLIENTS) as pool, tqdm(total=REQUESTS, mininterval=10) as progress:
        for first in range(ROUNDS):
            for kind, sample in pool.map(lambda n: send(front, n), range(first, REQUESTS, ROUNDS)):
                kinds[kind] += 1
                samples.add(sample)
                progress.update()
            usage.append(memory(servers))
    preemptions = servers[-1].metric("num_preemptions_total")
    print(dict(kinds), f"{preemptions:.0f} preemptions; host and device MiB after each fifth:")
    print([(round(host / MEGABYTE), round(device / MEGABYTE, 2)) for host, device in usage])
    assert (kinds.total(), len(kinds)) == (REQUESTS, 4)
    print(verdict := judge.verdict(samples - {None}))
    assert verdict.within_margin == 1
    check_decoding_stays_in_graphs(servers[-1], ranks)
    (warm_host, warm_device), (host, device) = usage[1], usage[-1]
    assert device - warm_device < MEGABYTE
    assert host - warm_host < 40 * MEGABYTE * len(servers)


def test_one_server(demo_model, judge):
    with Server(demo_model, *mtp(3), *CROWDED) as server:
        soak(server, [server], judge)


@pytest.mark.ranks
def test_a_prefill_and_a_decode_server(demo_model, judge):
    prefill = Side(demo_model, "producer", *mtp(1), *CROWDED, "--num-gpu-blocks-override", 1024)
    decode = Side(demo_model, "consumer", *mtp(3), *CROWDED)
    with together(prefill, decode), Routed(prefill, decode) as front:
        soak(front, [prefill, decode], judge)
