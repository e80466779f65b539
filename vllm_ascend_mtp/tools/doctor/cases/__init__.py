"""Every form in which the plugin calls a vendor operator, in the `CASES` of a module here."""

import importlib
import pkgutil

import torch_npu  # noqa: F401 - gives torch its `npu` device

from vllm_ascend_mtp.tools.doctor.cases import collectives

_MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
]
CASES = [
    case
    for module in _MODULES
    if module is not collectives
    for case in getattr(module, "CASES", ())
]
PAIR_CASES = [
    *collectives.CASES,
    *(case for module in _MODULES for case in getattr(module, "PAIR_CASES", ())),
]
