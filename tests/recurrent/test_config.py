"""What start-up makes of a model with recurrent layers, before any weight is loaded."""

import json

import pytest
from vllm.config import KVTransferConfig

from benchmarks.models import QWEN35_27B, QWEN35_35B_A3B, QWEN35_397B_A17B
from tests.startup.test_refusals import configure, drafts
from vllm_ascend_mtp.tools.preflight.report import Memory


@pytest.fixture
def configured(tmp_path):
    def with_model(model=QWEN35_35B_A3B, text=None, **arguments):
        model = model | {"text_config": model["text_config"] | (text or {})}
        (tmp_path / "config.json").write_text(json.dumps(model))
        return configure(tmp_path, skip_tokenizer_init=True, load_format="dummy", **arguments)

    return with_model


@pytest.mark.parametrize(
    ("model", "arguments", "tokens"),
    [
        (QWEN35_35B_A3B, {}, 1024),
        (QWEN35_35B_A3B, {"block_size": 128}, 1024),
        (QWEN35_35B_A3B, {"block_size": 1536}, 2048),
        (QWEN35_35B_A3B, {"mamba_block_size": 4096}, 4096),
        (QWEN35_27B, {"tensor_parallel_size": 2}, 768),
        (QWEN35_27B, {"tensor_parallel_size": 8}, 384),
        (QWEN35_397B_A17B, {"tensor_parallel_size": 16}, 256),
    ],
)
def test_a_block_of_keys_is_as_large_as_whole_states(configured, model, arguments, tokens):
    cache = configured(model, **arguments).cache_config
    assert (cache.block_size, cache.mamba_block_size) == (tokens, tokens)


def test_a_published_checkpoint_is_served_as_a_text_model(configured):
    config = configured(**drafts(7))
    assert not config.model_config.is_multimodal_model
    assert not config.model_config.uses_mrope
    assert config.cache_config.mamba_ssm_cache_dtype == "bfloat16"
    assert not configured(language_model_only=True).model_config.is_multimodal_model


TRANSFER = KVTransferConfig(kv_connector="MooncakeConnectorV1", kv_role="kv_consumer")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (drafts(8), "is 8, but the recurrent operator takes at most 8 tokens.*Use 7 or fewer"),
        ({"prefill_context_parallel_size": 2}, "context-parallel-size.*in order"),
        (
            {"tensor_parallel_size": 4, "decode_context_parallel_size": 2},
            "decode-context-parallel-size.*in order",
        ),
        ({"pipeline_parallel_size": 2}, "states cannot be transferred"),
        ({"kv_transfer_config": TRANSFER}, "nor the cache pool carries recurrent states"),
        (
            {"additional_config": {"torchair_graph_config": {"enabled": True}}},
            "torchair would copy the whole cache",
        ),
        ({"dtype": "float16"}, "bf16 only.*--dtype bfloat16"),
        ({"mamba_ssm_cache_dtype": "float16"}, "state in float16.*--mamba-ssm-cache-dtype"),
        ({"mamba_cache_dtype": "float32"}, "state in float32.*--mamba-cache-dtype"),
        ({"kv_cache_dtype": "int8"}, "needs a model with latent attention"),
        ({"prefix_match_unit": 128}, "only at a block's end"),
        ({"disable_hybrid_kv_cache_manager": True}, "different kinds of block"),
        ({"text": {"linear_key_head_dim": 256}}, "256 dimensions per key head, .* limit of 128"),
        ({"text": {"linear_num_value_heads": 128}}, "128 value heads per rank"),
        ({"text": {"head_dim": 512}}, "heads wider than 256"),
        ({"text": {"mtp_num_hidden_layers": 0}, **drafts()}, "has no MTP layer"),
        ({"text": {"mtp_num_hidden_layers": 3}, **drafts()}, "several MTP layers"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(configured, arguments, message):
    with pytest.raises(ValueError, match=message):
        configured(**arguments)


def test_preflights_longest_request_leaves_room_for_its_states():
    memory = Memory(
        0, 0, 0, 0, 0, cache_blocks=21, block_bytes=1, block_tokens=512, state_blocks=15
    )
    assert memory.longest_request == 5 * 512
    assert [memory.requests_of(5 * 512 + more) for more in (0, 1)] == [1, 0]
