"""What cannot work is refused before any weight is loaded, with its cause and its remedy."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import MambaConfig
from vllm import EngineArgs

from tests.harness.server import Server, ServerDied, mtp

SYNTHETIC = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}


def drafts(count=3, **more):
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": count, **more}}


def profiled(folder="traces", **more):
    return {"profiler_config": {"profiler": "torch", "torch_profiler_dir": folder, **more}}


def configure(model, **arguments):
    return EngineArgs(model=str(model), **arguments).create_engine_config()


def altered(model, folder, **changes):
    copy = shutil.copytree(model, folder / "model")
    config = json.loads((copy / "config.json").read_text()) | changes
    config = {key: value for key, value in config.items() if value is not None}
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def test_full_decode_graphs_and_blocks_of_128_are_the_default(demo_model):
    config = configure(demo_model, **drafts())
    assert config.compilation_config.cudagraph_mode.name == "FULL_DECODE_ONLY"
    assert config.cache_config.block_size == 128


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (drafts(16), "is 16.*Use 15 or fewer"),
        (drafts(draft_sample_method="probabilistic"), "draft_sample_method.*Remove it"),
        (drafts(rejection_sample_method="block"), "rejection_sample_method.*Remove it"),
        (drafts(**SYNTHETIC, fly_window_size=1), "fly_window_size.*Remove it"),
        (drafts(method="ngram", prompt_lookup_max=3), "'ngram' is not supported.*mtp"),
        ({"profiler_config": {"profiler": "cuda"}}, 'only NVIDIA\'s GPUs.*"torch"'),
        (profiled(torch_profiler_activities=["CPU", "CUDA"]), "no CUDA activity.*PrivateUse1"),
        (profiled("s3://bucket/traces"), "cannot write to s3.*local folder"),
        ({"block_size": 24}, "multiple of 16.*not 24.*Remove --block-size"),
        ({"block_size": 2048}, "up to 1024, not 2048"),
        ({"additional_config": {"lenghts": "exact"}}, 'unknown setting.*mean "lengths"'),
        ({"additional_config": {"turbo": True}}, "unknown setting 'turbo'. Remove it"),
        ({"additional_config": {"lengths": "loose"}}, '"bounded" or "exact"'),
        ({"model_impl": "transformers"}, "Transformers backend.*Remove --model-impl"),
        ({"dtype": "float32"}, "float32.*--dtype bfloat16"),
        ({"dtype": "float16"}, "bf16 only.*--dtype bfloat16"),
        ({"kv_cache_dtype": "fp8"}, "Remove --kv-cache-dtype"),
        ({"quantization": "fp8"}, "no FP8.*bf16"),
        ({"enable_lora": True}, "LoRA.*Remove --enable-lora"),
        ({"enable_prompt_embeds": True}, "Remove --enable-prompt-embeds"),
        ({"cpu_offload_gb": 1}, "Remove --cpu-offload-gb"),
        ({"runner": "pooling"}, "pooling"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism.*Use tensor"),
        ({"tensor_parallel_size": 3}, "divisible"),
        ({"decode_context_parallel_size": 2}, "(?i)divisible|dcp"),
        (
            {
                "tensor_parallel_size": 2,
                "decode_context_parallel_size": 2,
                "cp_kv_cache_interleave_size": 48,
            },
            "interleave must divide the block size, 128, and 48 does not",
        ),
        (
            {"tensor_parallel_size": 4, "data_parallel_size": 8, "enable_expert_parallel": True},
            "16 experts.*32 ranks",
        ),
    ],
)
def test_an_unsupported_setting_is_refused(demo_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        configure(demo_model, **arguments)


def test_an_fp8_checkpoint_is_refused(demo_model, tmp_path):
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    with pytest.raises(ValueError, match=r"no FP8.*Convert it to bf16"):
        configure(altered(demo_model, tmp_path, quantization_config=fp8))


def test_a_config_without_an_mtp_layer_is_refused(demo_model, tmp_path):
    with pytest.raises(ValueError, match=r"no MTP layer.*remove --speculative-config"):
        configure(altered(demo_model, tmp_path, num_nextn_predict_layers=0), **drafts())


def test_a_family_without_mtp_is_refused(demo_model, tmp_path):
    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rope_scaling": None}
    model = altered(demo_model, tmp_path, num_nextn_predict_layers=None, **llama)
    with pytest.raises(ValueError, match=r"no MTP layer.*remove --speculative-config"):
        configure(model, **drafts())


def test_gqa_takes_any_block_size_that_mla_does(demo_model, tmp_path):
    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rope_scaling": None}
    model = altered(demo_model, tmp_path, num_nextn_predict_layers=None, **llama)
    assert configure(model, block_size=48).cache_config.block_size == 48


def test_recurrent_layers_are_refused(tmp_path):
    MambaConfig(architectures=["MambaForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has recurrent layers"):
        configure(tmp_path, skip_tokenizer_init=True)


def test_other_head_sizes_are_refused(demo_model, tmp_path):
    with pytest.raises(ValueError, match="kv_lora_rank = 512, and this model has 256"):
        configure(altered(demo_model, tmp_path, kv_lora_rank=256))


def test_vllm_serve_exits_when_the_mtp_weights_were_stripped(demo_model, tmp_path):
    model = altered(demo_model, tmp_path)
    weights = load_file(model / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in weights.items() if ".layers.2." not in name}
    (model / "model.safetensors").unlink()
    save_file(kept, model / "model.safetensors")
    server = Server(model, *mtp(3))
    with pytest.raises(ServerDied, match=r"no MTP layer.*remove --speculative-config"), server:
        pass
    assert server.process.returncode > 0
