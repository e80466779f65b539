"""Checks of the command line that must run before vLLM's own, where the platform has no hook."""

from typing import Any

from vllm.engine import arg_utils
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig

from vllm_ascend_mtp.compat.patching import patch_once
from vllm_ascend_mtp.config import files
from vllm_ascend_mtp.config.refusals import refuse

_DRAFTING = '{"method": "mtp", "num_speculative_tokens": 3}'


def check_files_first() -> None:
    """Check the model's files before vLLM first reads them."""
    stock = arg_utils.maybe_override_with_speculators

    def check_and_override(*, model: str, tokenizer: str | None, **more: Any) -> Any:
        if not isinstance(drafting := more.get("vllm_speculative_config") or {}, dict):
            refuse(f"--speculative-config is {drafting!r}", f"Use an object, like {_DRAFTING}")
        files.check_files(str(model), files.MODEL_FILES)
        files.check_files(str(tokenizer or model), files.TOKENIZER_FILES)
        if drafter := drafting.get("model"):
            files.check_files(str(drafter), files.DRAFTER_FILES)
        return stock(model=model, tokenizer=tokenizer, **more)

    patch_once(arg_utils, "maybe_override_with_speculators", check_and_override)


def require_num_speculative_tokens() -> None:
    """Require `num_speculative_tokens`, which vLLM compares with 1 before it sets a default."""
    stock = MTPSpeculatorConfig.adapt_draft_model_config.__func__

    def adapt(cls: type, spec: Any) -> Any:
        if spec.num_speculative_tokens is None:
            refuse("--speculative-config has no num_speculative_tokens", f"Write it as {_DRAFTING}")
        return stock(cls, spec)

    patch_once(MTPSpeculatorConfig, "adapt_draft_model_config", classmethod(adapt))
