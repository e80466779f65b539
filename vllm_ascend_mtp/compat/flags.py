"""Refuses unsupported flags early. vLLM's own errors omit the flag, or ask for another one."""

from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_ascend_mtp.compat.patching import patch_once
from vllm_ascend_mtp.config.refusals import refuse

FEATURES = {
    "--enable-sleep-mode": "sleep mode",
    "--checkpoint-prepare-on-startup": "checkpointing the process",
    "--enable-cumem-allocator": "CUDA's allocator",
    "--enable-extensible-kv-cache": "an extensible KV cache",
    "--enable-elastic-ep": "elastic expert parallelism",
    "--enable-fault-tolerance": "fault tolerance",
    "--enable-return-routed-experts": "returning the routed experts",
}


def refuse_flags_by_name() -> None:
    stock = EngineArgs.create_engine_config

    def create(arguments: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        for flag, feature in FEATURES.items():
            if getattr(arguments, flag.removeprefix("--").replace("-", "_")):
                refuse(f"{feature} is not supported", f"Remove {flag}")
        return stock(arguments, *args, **kwargs)

    patch_once(EngineArgs, "create_engine_config", create)
