"""The same function at the smallest sizes that the fused prolog and A3's dispatch take.

Channels are repeated, which leaves every norm unchanged, and the layers that read them average.
"""

from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint

_SIZES = {"hidden_size": 1024, "q_lora_rank": 1536}
# By the last part of a module's name: those that write the channels, and those that read them.
_WRITERS = {
    "hidden_size": (
        *("o_proj", "down_proj", "eh_proj", "norm", "enorm", "hnorm"),
        *("input_layernorm", "post_attention_layernorm"),
    ),
    "q_lora_rank": ("q_a_proj", "q_a_layernorm"),
}
_READERS = {
    "hidden_size": (
        *("q_a_proj", "kv_a_proj_with_mqa", "gate", "gate_proj", "up_proj", "eh_proj"),
        *("lm_head", "head", "wk", "weights_proj"),
    ),
    "q_lora_rank": ("q_b_proj", "wq_b"),
}


def widen(model: Checkpoint) -> None:
    for size_name, size in _SIZES.items():
        times = size // model.config[size_name]
        model.config[size_name] = size
        for name, tensor in model.tensors.items():
            module, kind = name.split(".")[-2:]
            if kind == "weight" and module in _WRITERS[size_name]:
                tensor = tensor.repeat_interleave(times, dim=0)
            if kind == "weight" and module in _READERS[size_name]:
                tensor = tensor.repeat_interleave(times, dim=1) / times
            if module == "embed_tokens" and size_name == "hidden_size":
                tensor = tensor.repeat_interleave(times, dim=1)
            model.tensors[name] = tensor
