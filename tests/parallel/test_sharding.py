"""`finegrained_tp_config`: weights that DP ranks share, whatever each of them has to do."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors import safe_open
from transformers import DeepseekV3Config, LlamaConfig

from tests.demo_checkpoint import derived
from tests.harness.command import config_of
from tests.harness.layouts import DP2, EP, ON_FIRST_RANK, PCP2, TP2, check, serve
from tests.harness.server import Server, mtp
from tests.harness.trial import CHUNKED, check_decoding_stays_in_graphs, mixed_jobs, run_trial
from tests.matrix.trial import judge_of
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.reference.language import prompt_ids

ON_SECOND_RANK = {"X-data-parallel-rank": "1"}
WINDOWS = "--worker-extension-cls", "tests.parallel.shard_windows.ShardWindows"
EVERY_PART = {"lmhead": 2, "embedding": 2, "oproj": 2, "mlp": 2}
SHARDED = (
    "lm_head",
    "model.embed_tokens",
    "model.layers.0.self_attn.o_proj",
    "model.layers.0.mlp.down_proj",
)


def sharding(sizes, **more):
    keys = {f"{part}_tensor_parallel_size": size for part, size in sizes.items()}
    return "--additional-config", json.dumps({"finegrained_tp_config": keys, **more})


def check_each_rank_holds_half(server, model):
    stored = {}
    for file in model.glob("*.safetensors"):
        with safe_open(file, "pt") as weights:
            names = weights.keys()
            stored |= {name: math.prod(weights.get_slice(name).get_shape()) for name in names}
    for held in server.ask_every_rank("weight_sizes"):
        for layer in (*SHARDED, "model.layers.2.self_attn.o_proj"):
            assert 2 * held[f"{layer}.weight"] == stored[f"{layer}.weight"]
        mlp = "model.layers.0.mlp"
        assert held[f"{mlp}.gate_up_proj.weight"] == stored[f"{mlp}.gate_proj.weight"]


def share_of_wrong_logprobs(server, judge, length, headers):
    prompt = prompt_ids(length, seed=length)
    reported = server.choices(prompt, 1, headers, prompt_logprobs=0)[0]["prompt_logprobs"][1:]
    expected = judge.logprobs(prompt)[range(length - 1), prompt[1:]].tolist()
    return sum(
        entry[str(token)]["logprob"] != pytest.approx(logprob, abs=judge.margin, rel=0.05)
        for entry, token, logprob in zip(reported, prompt[1:], expected, strict=True)
    ) / len(expected)


@pytest.mark.ranks
def test_ranks_join_each_others_calls_when_idle_decoding_or_scoring_a_prompt(demo_model, judge):
    with serve(demo_model, 3, *DP2, *EP, *sharding(EVERY_PART), *WINDOWS) as server:
        check_each_rank_holds_half(server, demo_model)
        check(server, judge, 3, ranks=2)
        run_trial(server, judge, 3, mixed_jobs(3, ordinary=0), headers=ON_FIRST_RANK).check()

        def wrong(length=200, headers=ON_FIRST_RANK):
            return share_of_wrong_logprobs(server, judge, length, headers)

        # In a random story bf16 now and then sends an unlikely token to another expert.
        assert wrong() < 0.05
        with ThreadPoolExecutor(2) as pool:
            assert max(pool.map(wrong, (333, 150), (ON_FIRST_RANK, ON_SECOND_RANK))) < 0.05
        for layer in SHARDED:  # The same check fails for a fault in any one shard.
            server.rpc("negate_second_shard", layer)
            assert wrong() > 0.05, layer
            server.rpc("negate_second_shard", layer)


@pytest.mark.slow
@pytest.mark.ranks
def test_static_and_dynamic_int8_layers_in_torchair():
    torchair = {"enabled": True, "graph_batch_sizes": [7]}
    flags = sharding(EVERY_PART, torchair_graph_config=torchair, graph_prefill_tokens=0)
    model = "deepseek-v3", "W8A8"
    with Server(derived(*model), *mtp(2), *CHUNKED, *DP2, *EP, *flags, *WINDOWS) as server:
        check_each_rank_holds_half(server, derived(*model))
        run_trial(server, judge_of(*model), 2, mixed_jobs(2, ordinary=3)).check()
        check_decoding_stays_in_graphs(server, ranks=2)


@pytest.fixture
def deepseek(tmp_path):
    config = DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16")
    config.save_pretrained(tmp_path)
    return tmp_path


def sizes_of(*command):
    return Settings.of(config_of(*command)).finegrained_tp_config.by_part


def test_older_commands_give_the_sizes_at_the_top_level(deepseek):
    older = {"lmhead_tensor_parallel_size": 2, "oproj_tensor_parallel_size": None}
    flags = sharding({"mlp": 2, "embedding": 1}, **older)
    assert sizes_of(deepseek, *DP2, *flags) == {"lmhead": 2, "mlp": 2}


@pytest.mark.parametrize("layout", [(), (*DP2, *TP2)])
def test_without_dp_or_with_tp_the_log_says_that_nothing_is_sharded(deepseek, layout, caplog):
    assert sizes_of(deepseek, *layout, *sharding({"lmhead": 16})) == {}
    assert caplog.text.count("Ignoring finegrained_tp_config") == 1


@pytest.mark.parametrize(
    ("sizes", "more", "message"),
    [
        ({"lmhead": 4}, DP2, "is 4, which does not divide --data-parallel-size, 2"),
        ({"oproj": 3}, ("--data-parallel-size", 3), "width of attention's output, 16384"),
        ({"embedding": 3}, ("--data-parallel-size", 3), "the padded vocabulary, 129280"),
        ({"mlp": 5}, ("--data-parallel-size", 5), "intermediate_size, 18432"),
        ({"mlp": "2"}, DP2, "is '2'. Use a whole number"),
        ({"lm_head": 2}, DP2, 'Did you mean "lmhead_tensor_parallel_size"'),
        ({"mlp": 2}, (*DP2, *PCP2, *EP), "not supported with PCP"),
        ({"mlp": 2}, (*DP2, "--hf-overrides", '{"tie_word_embeddings": true}'), "tied embedding"),
    ],
)
def test_refusals(deepseek, sizes, more, message):
    with pytest.raises(ValueError, match=message):
        config_of(deepseek, *more, *sharding(sizes))


def test_a_dense_model_is_refused(tmp_path):
    LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="a dense model"):
        config_of(tmp_path, *DP2, *sharding({"lmhead": 2}))
