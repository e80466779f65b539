"""Check 1: each vendor name that the plugin uses exists, and takes the plugin's arguments."""

import importlib
import inspect
from collections.abc import Iterable, Iterator
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch

from conformance import records
from conformance.checks.findings import Finding, failed, unchecked
from conformance.checks.uses import Arguments, Use, uses_in


def check(sources: Iterable[Path], recorded: Path) -> Iterator[Finding]:
    for file in sources:
        yield from map(_check_use, uses_in(file))
    # Only a run shows the methods of streams, events and graphs, and what `**` held.
    for call in records.read(recorded, "call"):
        arguments = Arguments(len(call["args"]), tuple(call["kwargs"]), complete=True)
        yield _check_use(Use(call["name"], "a recorded call", arguments))


def resolve(name: str) -> Any:
    package, *parts = name.split(".")
    found: Any = importlib.import_module(package)
    for part in parts:
        if inspect.ismodule(found) and not hasattr(found, part.removesuffix("()")):
            found = importlib.import_module(f"{found.__name__}.{part}")
        else:
            found = getattr(found, part.removesuffix("()"))
        if part.endswith("()"):
            found = found()
    return found


def overloads(operator: Any) -> list[torch._ops.OpOverload]:
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return [getattr(operator, name) for name in operator.overloads()]
    return [operator] if isinstance(operator, torch._ops.OpOverload) else []


def _check_use(use: Use) -> Finding:
    try:
        found = resolve(use.name)
    except (AttributeError, ImportError):
        if _can_only_be_set(use.name):
            return Finding(use.name)
        return failed(use.name, f"does not exist ({use.place})")
    if use.arguments is None:
        return Finding(use.name)
    try:
        signatures = [_signature(op._schema) for op in overloads(found)]
        signatures = signatures or [inspect.signature(found)]
    except ValueError:
        return unchecked(use.name, "arguments")
    problems = [_problem(signature, use.arguments) for signature in signatures]
    return failed(use.name, f"{problems[0]} ({use.place})") if all(problems) else Finding(use.name)


def _can_only_be_set(name: str) -> bool:
    """`torch.npu.config` takes any attribute in silence, and acts on those that it names."""
    owner, _, option = name.rpartition(".")
    is_option = owner.endswith("npu.config")
    return is_option and f'"{option}"' in inspect.getsource(resolve(owner).__setattr__)


def _signature(schema: torch.FunctionSchema) -> Signature:
    return Signature(
        [
            Parameter(
                argument.name,
                Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=None if argument.has_default_value() else Parameter.empty,
            )
            for argument in schema.arguments
        ]
    )


def _problem(signature: Signature, arguments: Arguments) -> str | None:
    bind = signature.bind if arguments.complete else signature.bind_partial
    try:
        bind(*[None] * arguments.positional, **dict.fromkeys(arguments.keywords))
    except TypeError as error:
        return str(error)
    return None
