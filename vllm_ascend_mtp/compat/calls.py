"""Guards the management calls of a running engine, so that an unsupported one cannot break it.

The engine core has to do the refusing. By the time that a worker is asked to sleep, for example,
the core has already aborted every request and stopped scheduling.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NoReturn

from vllm.logger import init_logger
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import DPEngineCoreProc, EngineCore
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.serial_utils import run_method

from vllm_ascend_mtp.config.refusals import refuse

logger = init_logger("vllm.ascend_mtp")

_OURS = "vllm-ascend-mtp: "
_FEATURES = {
    ("sleep mode (--enable-sleep-mode)", "Use /pause, which keeps the memory"): (
        *("sleep", "wake_up", "discard", "release_kv_cache_memory"),
        *("checkpoint_prepare", "checkpoint_restore"),
    ),
    ("weight transfer (--weight-transfer-config)", "Save the weights, and call reload_weights"): (
        *("init_weight_transfer_engine", "shutdown_weight_transfer_engine", "update_weights"),
        *("start_weight_update", "start_draft_weight_update", "finish_weight_update"),
    ),
    ("LoRA (--enable-lora)", "Merge the adapter into a checkpoint, and call reload_weights"): (
        *("add_lora", "remove_lora", "list_loras", "pin_lora"),
    ),
    ("saving weights in their on-device layout", "Keep the original checkpoint"): (
        *("save_sharded_state", "save_tensorized_model"),
    ),
    ("elastic expert parallelism (--enable-elastic-ep)", "Restart with the new layout"): (
        *("scale_elastic_ep", "elastic_ep_execute"),
    ),
    ("fault tolerance (--enable-fault-tolerance)", "Restart the server"): ("handle_ft_command",),
}
UNSUPPORTED = {method: feature for feature, methods in _FEATURES.items() for method in methods}
ENGINES_OWN = {
    *("init_worker", "init_device", "load_model", "determine_available_memory", "shutdown"),
    *("initialize_from_config", "compile_or_warm_up_model", "update_max_model_len"),
    *("set_kv_cache_layout", "set_mamba_block_size", "extend_kv_cache", "notify_kv_cache_ready"),
    *("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch"),
    *("probe_forward", "poll_kv_transfers", "disable_extensible_kv_cache"),
}
"""Worker methods for start-up and for steps. Calling one at another time corrupts the worker."""


def refuse_call(method: str) -> NoReturn:
    feature, remedy = UNSUPPORTED[method]
    refuse(f"{method} is refused, because {feature} is not supported", remedy)


@dataclass
class _Failure:
    message: str


def _answer(method: Any, worker: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `method` on a worker, and return any error instead of raising it.

    vLLM stops reading replies at the first rank that raises, and then mistakes the other ranks'
    replies for those of its next call.
    """
    if isinstance(method, str) and not hasattr(worker, method):
        return _Failure(f"{_OURS}a worker has no method {method!r}. Check its spelling.")
    try:
        return run_method(worker, method, args, kwargs)
    except Exception as error:
        if str(error).startswith(_OURS):
            return _Failure(str(error))
        logger.exception("A call to the worker failed.")
        return _Failure(f"{type(error).__name__}: {error}")


def _collective_rpc(
    stock: Callable[..., list[Any]],
    engine: EngineCore,
    method: Any,
    timeout: float | None = None,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> list[Any]:
    if not hasattr(engine, "scheduler"):  # The engine is still starting.
        return stock(engine, method, timeout, args, kwargs)
    if method in UNSUPPORTED:
        refuse_call(method)
    if method in ENGINES_OWN:
        refuse(
            f"{method} is part of the engine's own start-up or step", "Do not call it through RPC"
        )
    if changes_weights := method in ("reload_weights", "reset_weights"):
        _require_paused(engine, method)
        # After a timeout, the weights would still change but the cache would not be reset.
        timeout = None
    # vLLM sends the callable with cloudpickle, but its arguments with pickle, which has no lambdas.
    answers = stock(engine, partial(_answer, method), timeout, (args, kwargs or {}))
    for answer in answers:
        if isinstance(answer, _Failure):
            raise (ValueError if answer.message.startswith(_OURS) else RuntimeError)(answer.message)
    if changes_weights:
        engine._reset_caches(reset_connector=False, reset_mm_cache=False)
    return answers


def _require_paused(engine: EngineCore, method: str) -> None:
    remedy = "Call /pause first, and /resume afterwards"
    if isinstance(engine, DPEngineCoreProc) and not engine.ignore_start_dp_wave:
        refuse(f"{method} needs all ranks of --data-parallel-size to be paused", remedy)
    if engine.scheduler.has_unfinished_requests():
        refuse(f"{method} would change the weights under running requests", remedy)


def _sleep(stock: Any, engine: EngineCore, level: int = 1, *args: Any, **kwargs: Any) -> Any:
    return refuse_call("sleep") if level else stock(engine, level, *args, **kwargs)


def _profile(stock: Any, engine: EngineCore, *args: Any, **kwargs: Any) -> Any:
    if engine.vllm_config.profiler_config.profiler is None:
        refuse("there is no profiler", "Start the server with --profiler-config")
    return stock(engine, *args, **kwargs)


async def _call_utility(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Raise a refusal as ValueError. RPC drops its type, and the server would return a 500."""
    try:
        return await stock(*args, **kwargs)
    except Exception as error:
        _, ours, refusal = str(error).partition(_OURS)
        if not ours:
            raise
        raise ValueError(ours + refusal) from None


def _wrap(owner: type, name: str, guard: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @wraps(stock)  # The core reads the signature to decode the arguments.
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return guard(stock, *args, **kwargs)

    if not hasattr(stock, "is_guarded"):
        vars(guarded)["is_guarded"] = True
        setattr(owner, name, guarded)


def _refusing(method: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: refuse_call(method)


def guard_calls() -> None:
    _wrap(EngineCore, "collective_rpc", _collective_rpc)
    _wrap(EngineCore, "sleep", _sleep)
    _wrap(EngineCore, "profile", _profile)
    for method in (
        *("release_kv_cache_memory", "save_sharded_state"),
        *("add_lora", "remove_lora", "list_loras", "pin_lora"),
    ):
        _wrap(EngineCore, method, _refusing(method))
    # vLLM would replace the server's metrics before the call failed.
    _wrap(AsyncLLM, "scale_elastic_ep", _refusing("scale_elastic_ep"))
    _wrap(AsyncMPClient, "_call_utility_async", _call_utility)
