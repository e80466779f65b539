"""Command lines in the forms that operators publish, at full size."""

import json
import shlex

BASE = (
    "--quantization ascend --enable-expert-parallel --trust-remote-code --seed 1024 "
    "--gpu-memory-utilization 0.92"
)
ENVIRONMENT = {
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    "HCCL_BUFFSIZE": "1024",
    "HCCL_OP_EXPANSION_MODE": "AIV",
    "TASK_QUEUE_ENABLE": "1",
    "VLLM_USE_V1": "1",
    "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": "480",
    "VLLM_ASCEND_BALANCE_SCHEDULING": "1",
    "VLLM_ASCEND_ENABLE_FUSED_MC2": "1",
    "VLLM_ASCEND_ENABLE_MLAPO": "1",
    "VLLM_ASCEND_ENABLE_NZ": "1",
}


def flag(name, **settings):
    return f"--{name}-config {shlex.quote(json.dumps(settings))}"


def drafts(count, method="mtp", **more):
    return flag("speculative", method=method, num_speculative_tokens=count, **more)


def ranks(dp, tp):
    return f"--data-parallel-size {dp} --tensor-parallel-size {tp}"


def mooncake(role, port, prefill=(2, 8), decode=(32, 1), **more):
    sizes = {"prefill": prefill, "decode": decode}
    extra = {side: {"dp_size": dp, "tp_size": tp} for side, (dp, tp) in sizes.items()}
    return {
        "kv_connector": "MooncakeConnectorV1",
        "kv_role": f"kv_{role}",
        "kv_port": str(port),
        "kv_connector_extra_config": extra | more,
    }


GRAPHS = flag("compilation", cudagraph_mode="FULL_DECODE_ONLY")


def one_node(dp=4, tp=4):
    return (
        f"{BASE} {ranks(dp, tp)} --max-num-seqs 16 --max-model-len 16384 "
        f"--max-num-batched-tokens 4096 {drafts(3)} {GRAPHS}"
    )


def prefill_server(port=30100, prefill=(2, 8), decode=(32, 1)):
    return (
        f"{BASE} {ranks(*prefill)} --enforce-eager --no-enable-prefix-caching --max-num-seqs 8 "
        f"--max-num-batched-tokens 16384 --max-model-len 65536 {drafts(1)} "
        f"{flag('additional', recompute_scheduler_enable=True)} "
        f"{flag('kv-transfer', **mooncake('producer', port, prefill, decode))}"
    )


def decode_server(port=30200, prefill=(2, 8), decode=(32, 1)):
    tuning = flag(
        "additional",
        recompute_scheduler_enable=True,
        multistream_overlap_shared_expert=True,
        finegrained_tp_config={"lmhead_tensor_parallel_size": min(decode[0], 16)},
    )
    return (
        f"{BASE} {ranks(*decode)} --no-enable-prefix-caching --max-num-seqs 28 "
        f"--max-num-batched-tokens 256 --max-model-len 65536 {drafts(1)} {GRAPHS} {tuning} "
        f"{flag('kv-transfer', **mooncake('consumer', port, prefill, decode))}"
    )
