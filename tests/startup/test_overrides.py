"""Each method that overrides one of vLLM's says so, and vLLM still has it with those parameters.

Otherwise a method that vLLM renames is never called again, and nothing fails.
"""

import importlib
import inspect
import pkgutil
from functools import cached_property
from inspect import Parameter

import pytest
from typing_extensions import override

import vllm_ascend_mtp

BUILT_BY_US = {"QuantizedExperts", "StepOrders"}
"""Classes whose constructors vLLM never calls, and which take what they like."""

_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_GATHERING = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def our_classes():
    for found in pkgutil.walk_packages(vllm_ascend_mtp.__path__, "vllm_ascend_mtp."):
        if found.name.split(".")[1] not in ("simulator", "reference"):
            for value in list(vars(importlib.import_module(found.name)).values()):
                if inspect.isclass(value) and value.__module__ == found.name:
                    yield value


def is_vllms(cls):
    return cls.__module__.partition(".")[0] == "vllm"


def function_of(member):
    for wrapper, attribute in (
        (classmethod | staticmethod, "__func__"),
        (property, "fget"),
        (cached_property, "func"),
    ):
        if isinstance(member, wrapper):
            member = getattr(member, attribute)
    return member if inspect.isfunction(inspect.unwrap(member)) else None


def methods_of(cls):
    """Those written in the class, and so none that a dataclass or a protocol adds."""
    for name, member in vars(cls).items():
        function = function_of(member)
        if function and inspect.unwrap(function).__code__.co_filename == inspect.getfile(cls):
            yield name, member


def is_marked(member):
    return any(getattr(each, "__override__", False) for each in (member, function_of(member)))


def parameters_of(member):
    found = list(inspect.signature(function_of(member)).parameters.values())
    return found if isinstance(member, staticmethod) else found[1:]


def vllms_member(cls, name):
    """The nearest that names its parameters. CustomOp calls all forms as it calls the native."""
    name = "forward_native" if name == "forward_oot" and hasattr(cls.__base__, name) else name
    members = [
        vars(base)[name] for base in cls.__mro__[1:] if is_vllms(base) and name in vars(base)
    ]
    for member in members:
        if not function_of(member) or {each.kind for each in parameters_of(member)} != {
            *_GATHERING
        }:
            return [member]
    return members[:1]


def takes_the_calls(ours, theirs):
    """Whether `ours` are `theirs`, or the first of them and a pass-through for the others."""
    gathered, open_ended = ({each.kind for each in side} & {*_GATHERING} for side in (ours, theirs))
    if open_ended == {*_GATHERING} and len(theirs) == 2:
        return True
    in_order, their_order = (
        [each.name for each in side if each.kind in _POSITIONAL] for side in (ours, theirs)
    )
    if in_order != their_order[: len(in_order)] or not open_ended <= gathered:
        return False
    named, their_named = (
        {each.name: each for each in side if each.kind not in _GATHERING} for side in (ours, theirs)
    )
    for name, parameter in their_named.items():
        if name in named:
            is_lost = named[name].default is Parameter.empty is not parameter.default
        elif parameter.kind in _POSITIONAL:
            is_lost = not gathered
        else:
            is_lost = Parameter.VAR_KEYWORD not in gathered
        if is_lost:
            return False
    added = [named[name] for name in named.keys() - their_named.keys()]
    return all(each.kind is each.KEYWORD_ONLY and each.default is not each.empty for each in added)


def way_of_use(member):
    is_read = isinstance(member, property | cached_property) or not function_of(member)
    return "an attribute" if is_read else "a method"


def spell(parameters):
    return ", ".join(str(each.replace(annotation=Parameter.empty)) for each in parameters)


def faults_of(cls):
    for name, member in methods_of(cls):
        where, found = f"{cls.__module__}.{cls.__name__}.{name}", vllms_member(cls, name)
        if not found:
            if is_marked(member) and not any(name in vars(base) for base in cls.__mro__[1:]):
                yield f"{where} overrides nothing"
            continue
        (theirs,) = found
        if name != "__init__" and not is_marked(member):
            yield f"{where} lacks @override"
        if way_of_use(member) != way_of_use(theirs):
            yield f"{where} is {way_of_use(member)}, and vLLM's is {way_of_use(theirs)}"
        elif function_of(theirs) and not (name == "__init__" and cls.__name__ in BUILT_BY_US):
            ours, theirs = parameters_of(member), parameters_of(theirs)
            if not takes_the_calls(ours, theirs):
                yield f"{where} takes ({spell(ours)}), and vLLM's takes ({spell(theirs)})"


def test_every_override_is_marked_and_matches_its_base():
    classes = list(our_classes())
    assert {"AscendPlatform", "AscendWorker", *BUILT_BY_US} <= {cls.__name__ for cls in classes}
    faults = [fault for cls in classes for fault in faults_of(cls)]
    assert not faults, "\n".join(faults)


def faults_over(**members):
    """Of one subclass, over a vLLM whose class has these members."""

    class Ours(type("Stock", (), {"__module__": "vllm.planted", **members})):
        def __init__(self, config, *args, **kwargs): ...

        @override
        def run(self, batch, eager=False): ...

        @classmethod
        @override
        def make(cls, config, *args, **kwargs): ...

        def load(self): ...

    return [fault.partition("Ours.")[2] for fault in faults_of(Ours)]


TODAY = {
    "__init__": lambda self, config, device: None,
    "run": lambda self, batch, eager=False: None,
    "make": classmethod(lambda cls, config, rank, *, eager=False: None),
}


def test_a_planted_class_that_matches_passes():
    assert faults_over(**TODAY) == []


@pytest.mark.parametrize("name", ["run", "make"])
def test_a_renamed_method_is_caught(name):
    renamed = {f"{old}_step" if old == name else old: member for old, member in TODAY.items()}
    assert faults_over(**renamed) == [f"{name} overrides nothing"]


@pytest.mark.parametrize(
    ("name", "member", "fault"),
    [
        ("run", lambda self, rows, eager=False: None, "takes"),
        ("run", lambda self, eager, batch: None, "takes"),
        ("run", lambda self, batch: None, "takes"),
        ("run", lambda self, batch, eager=False, dummy=False: None, "takes"),
        ("run", lambda self, batch, eager=False, *, dummy=False: None, "takes"),
        ("run", lambda self, batch, eager=False, **more: None, "takes"),
        ("run", lambda self, batch=None, eager=False: None, "takes"),
        ("run", property(lambda self: None), "is a method, and vLLM's is an attribute"),
        ("make", classmethod(lambda cls, rank, config: None), "takes"),
        ("__init__", lambda self, vllm_config, device: None, "takes"),
        ("load", lambda self: None, "lacks @override"),
    ],
)
def test_a_changed_or_new_method_is_caught(name, member, fault):
    (found,) = faults_over(**TODAY | {name: member})
    assert found.startswith(f"{name} {fault}")
