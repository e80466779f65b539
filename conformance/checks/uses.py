"""Finds the vendor's names in source code, including the lines that no recorded run reaches."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_VENDOR = ("torch_npu.", "torch.npu.", "torch.ops.npu.", "torchair.")
# What is set on this object is the vendor's name too. "()" in a name stands for making one.
_CONFIG = "torchair.CompilerConfig"


@dataclass(frozen=True)
class Arguments:
    positional: int
    keywords: tuple[str, ...]
    complete: bool
    """False where `*` or `**` may supply more."""


@dataclass(frozen=True)
class Use:
    name: str
    place: str
    arguments: Arguments | None = None


def uses_in(file: Path) -> Iterator[Use]:
    nodes = list(ast.walk(ast.parse(file.read_text())))
    meanings = dict(_imports(nodes))
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            made, target = _dotted(node.value.func, meanings), node.targets[0]
            if made == _CONFIG:
                meanings[ast.unparse(target)] = f"{_CONFIG}()"
    calls = {id(node.func): node for node in nodes if isinstance(node, ast.Call)}
    prefixes = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and id(node) not in prefixes:
            name = _dotted(node, meanings)
            if name.startswith(_VENDOR):
                call = calls.get(id(node))
                yield Use(name, f"{file}:{node.lineno}", _arguments(call) if call else None)


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def _dotted(node: ast.expr, meanings: dict[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        if meaning := meanings.get(ast.unparse(node)):
            return meaning
        owner = _dotted(node.value, meanings)
        return owner and f"{owner}.{node.attr}"
    return meanings.get(node.id, "") if isinstance(node, ast.Name) else ""


def _arguments(call: ast.Call) -> Arguments:
    positional = sum(not isinstance(argument, ast.Starred) for argument in call.args)
    keywords = tuple(keyword.arg for keyword in call.keywords if keyword.arg)
    complete = positional + len(keywords) == len(call.args) + len(call.keywords)
    return Arguments(positional, keywords, complete)
