"""Fits the engines that vLLM's tests start to a small model. No assertion is changed.

This runs inside a copy of vLLM's `tests` package, into which our harness is linked.
"""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

from tests.harness import preloaded
from tests.harness.server import Server, mtp

MODEL = Path("model")
DRAFTS = 3
MAX_REQUESTS = 8
STEP_TOKENS = 256
# An untrained model seldom ends a reply by itself.
LONGEST_REPLY = 200
FEW_GRAPHS = {"decode_cudagraph_capture_request_sizes": [2]}
SHORT_PREFILLS = {"graph_prefill_tokens": 0}
# The demo's tokenizer spells these tests' prompts out in bytes, which outgrows their limits.
LONG_IN_BYTES = "test_get_logprobs_and_prompt_logprobs", "test_spec_decode_logprobs"
KEPT_SPECULATIVE_KEYS = {
    *("num_speculative_tokens", "max_model_len", "rejection_sample_method"),
    *("synthetic_acceptance_length", "synthetic_acceptance_rates"),
}
# With the number of values that each takes.
DROPPED_FLAGS = {
    **dict.fromkeys(("--enforce-eager", "--enable-lora"), 0),
    **dict.fromkeys(("--lora-modules", "--max-lora-rank", "--max-cpu-loras"), 1),
    **dict.fromkeys(("--dtype", "--max-num-seqs", "--max-model-len"), 1),
    "--gpu-memory-utilization": 1,
}


class StandIn:
    """The model that runs in place of the one that a test names."""

    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        config = config.get("text_config", config)
        self.has_mtp = any(map(config.get, ("num_nextn_predict_layers", "mtp_num_hidden_layers")))
        self.takes_fp16 = "kv_lora_rank" not in config
        self.longest = config["max_position_embeddings"]
        self._server = self._launch = None
        self._in_use = False

    def engine_options(self, given):
        options = given | {"compilation_config": FEW_GRAPHS, "additional_config": SHORT_PREFILLS}
        # A test that limits the blocks wants enough requests to cause preemption.
        most = MAX_REQUESTS * (2 if given.get("num_gpu_blocks_override") else 1)
        options["max_num_seqs"] = min(given.get("max_num_seqs") or most, most)
        options["max_num_batched_tokens"] = given.get("max_num_batched_tokens") or STEP_TOKENS
        options["enable_chunked_prefill"] = True
        for size in "gpu_memory_utilization", "kv_cache_memory_bytes":  # Of a far larger device.
            options.pop(size, None)
        if (given.get("max_model_len") or 0) > self.longest:
            options["max_model_len"] = self.longest
        if not (self.takes_fp16 and given.get("dtype") in ("half", "float16")):
            options["dtype"] = "bfloat16"
        theirs = dict(given.get("speculative_config") or {})
        test = os.environ["PYTEST_CURRENT_TEST"]
        if any(name in test for name in LONG_IN_BYTES):
            options["max_model_len"] = 1024
            theirs.pop("max_model_len", None)
        # A test of speculative decoding compares with an engine that has none.
        is_reference = not theirs and "spec_decod" in test
        if self.has_mtp and not is_reference:
            kept = theirs.keys() & KEPT_SPECULATIVE_KEYS
            ours = {"method": "mtp", "num_speculative_tokens": DRAFTS}
            options["speculative_config"] = ours | {key: theirs[key] for key in kept}
        return options

    def server(self, model, given, environment):
        """The running server if it was started in the same way, and otherwise a new one."""
        given = ["--max-model-len" if each == "--max_model_len" else each for each in given]
        flags, rest = [], list(given)
        while rest:
            if (flag := rest.pop(0)) in DROPPED_FLAGS:
                del rest[: DROPPED_FLAGS[flag]]
            else:
                flags.append(flag)
        if "--max-model-len" in given:
            length = int(given[given.index("--max-model-len") + 1])
            flags += ["--max-model-len", min(length, self.longest)]
        flags += ["--max-num-seqs", MAX_REQUESTS, *(mtp(DRAFTS) if self.has_mtp else ())]
        flags = ["--max-num-batched-tokens", STEP_TOKENS, *flags]
        flags += ["--override-generation-config", json.dumps({"max_new_tokens": LONGEST_REPLY})]
        flags += ["--compilation-config", json.dumps(FEW_GRAPHS)]
        flags += ["--additional-config", json.dumps(SHORT_PREFILLS)]
        # As under vLLM's own runner. Otherwise the fuzzer would find /pause and /collective_rpc.
        environment = {"VLLM_SERVER_DEV_MODE": "0"} | (environment or {})
        launch = model, flags, environment
        if self._in_use:  # The test wants two at once. The second is not shared.
            return Server(model, *flags, env=environment, cwd=Path.cwd()).__enter__()
        if launch != self._launch or self._server.process.poll() is not None:
            self.close()
            self._server = Server(model, *flags, env=environment, cwd=Path.cwd()).__enter__()
            self._launch = launch
        self._in_use = True
        return self._server

    def release(self, server):
        print(server.excerpt)
        if server is self._server:
            self._in_use = False
        else:
            server.close()

    def close(self):
        if self._launch:
            self._server.close()
        self._launch = None


def pytest_addoption(parser):
    parser.addoption("--vocabulary", type=int, default=10240, help="the stand-in's, up to 39,000")


def pytest_configure(config):
    from vllm import LLM
    from vllm.v1.engine.async_llm import AsyncLLM

    import tests.harness.preload  # noqa: F401 - each forked engine then starts sooner.
    from tests import conftest, utils
    from tests.upstream.stand_in import write

    if not MODEL.exists():
        write(MODEL, config.getoption("vocabulary"))
    stand_in = StandIn(MODEL)
    config.add_cleanup(stand_in.close)
    start_engine, start_async_engine = LLM.__init__, AsyncLLM.from_engine_args

    def start_fitted_engine(self, model, **options):
        stand_in.close()
        start_engine(self, model, **stand_in.engine_options(options))

    def start_fitted_async_engine(arguments):
        stand_in.close()
        given = {"speculative_config": arguments.speculative_config}
        fitted = stand_in.engine_options(given) | {"gpu_memory_utilization": 0.9}
        return start_async_engine(replace(arguments, **fitted))

    def attach(self, model, vllm_serve_args, *, env_dict=None, **_):
        self.running = stand_in.server(model, vllm_serve_args, env_dict)
        address = urlsplit(self.running.url)
        self.host, self.port, self.uds = address.hostname, address.port, None

    LLM.__init__ = start_fitted_engine
    AsyncLLM.from_engine_args = staticmethod(start_fitted_async_engine)
    utils.RemoteOpenAIServer.__init__ = attach
    utils.RemoteOpenAIServer.__exit__ = lambda self, *_: stand_in.release(self.running)
    utils.get_attn_backend_list_based_on_platform = lambda: ["auto"]
    utils.large_gpu_mark = lambda min_gb: pytest.mark.skipif(False, reason="the model is small")
    utils.gpu_tier_mark = lambda **_: []  # The simulator has several devices.
    conftest.HfRunner.get_default_device = lambda self: "cpu"
    torch.cuda._is_in_bad_fork = lambda: False  # Or vLLM would spawn each engine afresh.
    preloaded.inspect_models_in_process()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """This file skips itself on every platform that it does not name."""
    from vllm.platforms import current_platform

    with pytest.MonkeyPatch.context() as patch:
        if collector.name == "test_streaming_input.py":
            patch.setattr(current_platform, "is_xpu", lambda: True)
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    """Servers start without LoRA, so no adapter is downloaded."""
    if fixturedef.argname.endswith("_lora_files"):
        fixturedef.func = lambda: "unused"


def pytest_collection_modifyitems(items):
    for item in items:
        if "lora" in item.name:
            item.add_marker(pytest.mark.skip(reason="LoRA is refused"))
        if re.search(r"\bray\b", item.name):
            item.add_marker(pytest.mark.skip(reason="it would start a cluster beyond loopback"))
