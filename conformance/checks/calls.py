"""Check 3: each recorded call binds to the real schema, and gets our shapes and dtypes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from conformance import records
from conformance.checks.findings import Finding, failed, unchecked
from conformance.checks.names import overloads, resolve
from conformance.records import Record, describe, rebuild


def check(recorded: Path) -> Iterator[Finding]:
    for call in records.read(recorded, "call"):
        if call["name"].startswith("torch_npu."):
            yield from _check_call(call)


def _check_call(call: Record) -> Iterator[Finding]:
    name, args = call["name"], rebuild(call["args"])
    kwargs = {key: rebuild(value) for key, value in call["kwargs"].items()}
    shown = f"in a call with {_brief(call['args'])} and {_brief(call['kwargs'])}"
    try:
        candidates = overloads(resolve(name))
    except (AttributeError, ImportError):
        yield failed(name, "does not exist")
        return
    if not candidates:
        return
    operator = next((op for op in candidates if _binds(op, args, kwargs)), None)
    if operator is None or "result" not in call:
        problem = "binds to no real schema" if operator is None else "failed on the simulator"
        yield failed(name, f"{problem} {shown}")
        return
    if operator._overloadname == "out":
        # It has no shape function of its own, and must be handed what the plain form returns.
        kwargs = {key: value for key, value in kwargs.items() if key not in ("out", "workspace")}
        operator = operator.overloadpacket.default
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Meta"):
        yield unchecked(name, "shapes")
        return
    try:
        real = _as_list(describe(operator(*args, **kwargs)))
    except Exception as error:
        yield failed(name, f"the vendor's shape function raises {error!r} {shown}")
        return
    simulated = _as_list(call["result"])
    if "out" in call["kwargs"] and kwargs.get("return_softmax_lse") is False:
        # Never written. The shape function says [0], and the wheel's own example passes [1].
        simulated, real = simulated[:1], real[:1]
    ours, theirs = _brief(simulated), _brief(real)
    subject = f"{name} {shown}"
    yield (
        Finding(subject) if ours == theirs else failed(name, f"gives {theirs}, not {ours}, {shown}")
    )


def _binds(operator: torch._ops.OpOverload, args: list[Any], kwargs: dict[str, Any]) -> bool:
    try:
        return torch._C._check_schema_allow_fake_script_object(operator._schema, *args, **kwargs)
    except RuntimeError:
        return False


def _as_list(result: Any) -> list[Any]:
    return result if isinstance(result, list) else [] if result is None else [result]


def _brief(described: Any) -> str:
    """With only the dtype and shape of each tensor."""
    if isinstance(described, list):
        return f"[{', '.join(map(_brief, described))}]"
    if not isinstance(described, dict):
        return repr(described)
    if "shape" in described:
        return f"{described['dtype']}{described['shape']}"
    return ", ".join(f"{key}={_brief(value)}" for key, value in described.items()) or "no keywords"
