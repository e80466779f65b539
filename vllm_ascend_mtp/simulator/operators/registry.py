"""Turns a schema and one Python function into an `npu::` operator with CPU and Meta kernels."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.operators.contract import Contract

Function = Callable[..., Any]
Body = TypeVar("Body", bound=Function)

_HOST_LIST_TYPES = ("List[int]", "Optional[List[int]]")


@dataclass(frozen=True)
class _Declaration:
    schema: str
    source: str
    body: Function
    simulated: frozenset[str]


_declarations: list[_Declaration] = []
# Kept alive, because a library unregisters its operators when it is garbage-collected.
_libraries: list[torch.library.Library] = []


def page(operator_name: str) -> str:
    """The vendor's reference page for an operator."""
    return f"op-plugin docs, torch_npu-{operator_name}.md"


def operator(
    schema: str, *, source: str | None = None, forwards_to: Function | None = None
) -> Callable[[Body], Body]:
    """Declare an operator. `source` is where its rules come from, by default its own page.

    The body takes a `Contract`, then by name the schema's arguments that it simulates, with the
    schema's defaults filled in. Any other argument is refused unless it has its default. A body
    that hands `**arguments` on names the receiver in `forwards_to`.
    """

    def declare(body: Body) -> Body:
        simulated = frozenset(
            name
            for function in (body, forwards_to or body)
            for name in inspect.signature(function).parameters
        )
        name = torch._C.parse_schema(schema).name
        _declarations.append(_Declaration(schema, source or page(name), body, simulated))
        return body

    return declare


def define_all() -> dict[str, Function]:
    library = torch.library.Library("npu", "FRAGMENT")
    _libraries.append(library)
    sources: dict[str, str] = {}
    for declaration in _declarations:
        overload = declaration.schema.partition("(")[0]
        library.define(declaration.schema)
        library.impl(overload, _kernel(declaration, shapes_only=False), "CPU")
        library.impl(overload, _kernel(declaration, shapes_only=True), "Meta")
        sources[overload.partition(".")[0]] = declaration.source
    return {
        name: _export(getattr(torch.ops.npu, name), Contract(name, source, shapes_only=False))
        for name, source in sources.items()
    }


def _kernel(declaration: _Declaration, shapes_only: bool) -> Function:
    schema = torch._C.parse_schema(declaration.schema)
    contract = Contract(schema.name, declaration.source, shapes_only)
    names = [argument.name for argument in schema.arguments]
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    simulated = {name: defaults[name] for name in names if name in declaration.simulated}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not (shapes_only or runtime.inside_launch()):
            raise contract.error("tensor arguments must be on the NPU, got host tensors")
        arguments = simulated.copy()
        kwargs.update(zip(names, args, strict=False))
        for name, value in kwargs.items():
            if name in simulated:
                arguments[name] = value
            elif isinstance(value, Tensor) or value != defaults[name]:
                raise contract.error(f"{name} is not simulated; leave it at {defaults[name]!r}")
        return declaration.body(contract, **arguments)

    return kernel


def _export(packet: Any, contract: Contract) -> Function:
    """The operator itself, behind a guard if it takes host lists.

    PyTorch turns a tensor into a list by reading it, before any kernel could object.
    """
    host_lists = [
        argument.name
        for argument in packet.default._schema.arguments
        if str(argument.type) in _HOST_LIST_TYPES
    ]
    if not host_lists:
        return packet

    def guard(function: Function) -> Function:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            for name in host_lists:
                if _holds_device_tensor(kwargs.get(name)):
                    raise contract.error(f"{name} must be a host list, got a device tensor")
            return function(*args, **kwargs)

        return guarded

    exported = guard(packet)
    for overload in packet.overloads():
        setattr(exported, overload, guard(getattr(packet, overload)))
    return exported


@runtime.own_time
def _holds_device_tensor(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else (value,)
    return any(isinstance(item, Tensor) and item.device.type != "cpu" for item in items)
