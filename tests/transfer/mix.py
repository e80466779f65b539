"""Good and bad hand-overs, from a router that sends no release. Each checks its own answers."""

import random
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import requests

from tests.transfer.pair import ask, check_error, prefill
from vllm_ascend_mtp.reference.language import prompt_ids

# Each passes P, which is asked for one token and no stream, and fails at another place in D.
REFUSED_BY_D = (
    {"max_tokens": "many"},
    {"min_tokens": 99},
    {"logprobs": 99},
    {"logprobs": 99, "stream": True},
)


class Mix:
    def __init__(self, prefill_server, decode_server):
        self.prefill, self.decode, self.samples = prefill_server, decode_server, []
        answer = prefill(self.prefill, [5])
        self.decode.generate([5], 1, kv_transfer_params=answer)
        self._where = {name: answer[name] for name in ("remote_engine_id", "remote_bootstrap_addr")}

    def jobs(self, seed, rounds):
        good = self.in_turn, self.at_once
        bad = self.refused_by_p, self.orphan, self.wrong_address, self.silent_host, self.hang_up
        jobs = [*good * 4, *bad, self.hang_up_on_both, *[self.refused_by_d] * 3] * rounds
        rng = random.Random(seed)
        rng.shuffle(jobs)
        return [(job, random.Random(rng.getrandbits(30))) for job in jobs]

    def in_turn(self, rng):
        prompts = _prompts(rng)
        params = prefill(self.prefill, prompts)
        self._keep(prompts, ask(self.decode, prompts, kv_transfer_params=params))

    def at_once(self, rng):
        prompts, params = _prompts(rng), self.for_d()
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(ask, self.decode, prompts, kv_transfer_params=params)
            prefill(self.prefill, prompts, transfer_id=params["transfer_id"])
        self._keep(prompts, reply.result())

    def refused_by_p(self, rng):
        prompts, params = _prompts(rng), self.for_d()
        wrong = rng.choice([{"temperature": -1}, {"logprobs": 99}, {"max_tokens": "one"}])
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(ask, self.decode, prompts, kv_transfer_params=params)
            refusal = ask(self.prefill, prompts, kv_transfer_params=_for_p(params), **wrong)
        assert refusal.status_code == 400, refusal.text
        check_error(reply.result(), 503, "does not hold this prompt")

    def refused_by_d(self, rng):
        prompts, wrong = _prompts(rng), rng.choice(REFUSED_BY_D)
        choices = {"n": rng.choice([1, 2]), "temperature": 1}
        asked = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        params = ask(self.prefill, prompts, **asked, **choices).json()["kv_transfer_params"]
        reply = ask(self.decode, prompts, kv_transfer_params=params, **choices, **wrong)
        assert '"code":400' in reply.text.replace(" ", ""), reply.text

    def orphan(self, rng):
        """P is never sent its half."""
        _give_up(self.decode, _prompts(rng), self.for_d(), rng)

    def wrong_address(self, rng):
        """With the engine id that the good requests beside it have."""
        for host, *error in ("127.0.0.1", 503, "handshake"), ("127.0.0.2", 400, "prefill_hosts"):
            with socket.socket() as closed:
                closed.bind((host, 0))
                address = f"http://{host}:{closed.getsockname()[1]}"
                params = self.for_d() | {"remote_bootstrap_addr": address}
                reply = ask(self.decode, _prompts(rng), kv_transfer_params=params)
                check_error(reply, *error)

    def silent_host(self, rng):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            address = f"http://127.0.0.1:{silent.getsockname()[1]}"
            params = self.for_d() | {"remote_bootstrap_addr": address}
            _give_up(self.decode, _prompts(rng), params, rng)

    def hang_up(self, rng):
        prompts = _prompts(rng)
        with self.stream(prompts, prefill(self.prefill, prompts)):
            pass

    def hang_up_on_both(self, rng):
        prompts, params = _prompts(rng), self.for_d()
        with self.stream(prompts, params):
            _give_up(self.prefill, prompts, _for_p(params), rng)

    def for_d(self):
        return self._where | {"do_remote_prefill": True, "transfer_id": uuid.uuid4().hex}

    @contextmanager
    def stream(self, prompts, params):
        """D has taken the request when the block begins, and its client hangs up at the end."""
        body = {"prompt": prompts, "max_tokens": 200, "stream": True, "kv_transfer_params": params}
        url = f"{self.decode.url}/v1/completions"
        with requests.post(url, json=body, stream=True, timeout=600):
            yield

    def _keep(self, prompts, reply):
        assert reply.ok, reply.text
        outputs = [choice["token_ids"] for choice in reply.json()["choices"]]
        assert list(map(len, outputs)) == [30] * len(prompts)
        self.samples += zip(prompts, outputs, strict=True)


def _prompts(rng):
    return [prompt_ids(rng.randint(2, 300), rng.getrandbits(30)) for _ in range(rng.choice([1, 3]))]


def _for_p(params):
    return {"do_remote_decode": True, "transfer_id": params["transfer_id"]}


def _give_up(server, prompts, params, rng):
    body = {"prompt": prompts, "max_tokens": 1, "kv_transfer_params": params}
    with suppress(requests.ReadTimeout):
        requests.post(f"{server.url}/v1/completions", json=body, timeout=(60, rng.random()))
