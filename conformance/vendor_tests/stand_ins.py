"""What the vendor's tests import from torch_npu's test kit and from CANN's, the `atk` package."""

import contextlib
import sys
import unittest
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch

_CHIPS = {"Ascend910B", "Ascend910_93"}
_ATK = (
    "atk.configs.dataset_config",
    "atk.configs.results_config",
    "atk.tasks.api_execute",
    "atk.tasks.api_execute.aclnn_base_api",
    "atk.tasks.api_execute.base_api",
    "atk.tasks.backends.lib_interface.acl_wrapper",
    "atk.tasks.dataset.base_dataset",
)
_ATK_CLASSES = ("AclFormat", "AclnnBaseApi", "BaseApi", "InputDataset", "OpsDataset", "TaskResult")


class TestCase(unittest.TestCase):
    """The criteria are those of Ascend/pytorch, torch_npu/testing/testcase.py."""

    def assertRtolEqual(self, x: Any, y: Any, prec: float = 1e-4, prec16: float = 1e-3) -> None:
        """All but a share `prec` of the values are within `prec`, absolutely or relatively."""
        if isinstance(x, list | tuple) and isinstance(y, list | tuple):
            for pair in zip(x, y, strict=True):
                self.assertRtolEqual(*pair, prec, prec16)
            return
        x, y = _on_host(x), _on_host(y)
        self.assertEqual((x.shape, x.dtype), (y.shape, y.dtype))  # noqa: PT009
        bound = prec16 if x.dtype == torch.float16 else prec
        x, y = x.double(), y.double()
        error, size = (x - y).abs(), torch.maximum(x.abs(), y.abs())
        beyond = min(int((~(error <= limit)).sum()) for limit in (bound, bound * size))
        if beyond > bound * x.numel():
            self.fail(f"{beyond} of {x.numel()} values differ by more than {bound}")

    def assertEqual(self, x: Any, y: Any, prec: Any = 1e-5, message: str = "") -> None:
        if not (torch.is_tensor(x) and torch.is_tensor(y)):
            return super().assertEqual(x, y)  # noqa: PT009
        bound = 1e-5 if isinstance(prec, str) else prec  # The message may come third.
        torch.testing.assert_close(_on_host(x).double(), _on_host(y).double(), rtol=0, atol=bound)


def _on_host(values: Any) -> torch.Tensor:
    return torch.as_tensor(values).detach().cpu()


def _unchanged(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    return lambda decorated: decorated


def _supported_devices(chips: list[str]) -> Callable[[Any], Any]:
    return _unchanged() if _CHIPS & set(chips) else _skip("for another chip")


_skip = unittest.skip
_MODULES: dict[str, dict[str, Any]] = {
    "torch_npu.testing.testcase": {"TestCase": TestCase, "run_tests": None},
    "torch_npu.testing.common_utils": {
        "SupportedDevices": _supported_devices,
        "create_common_tensor": None,
        "get_npu_device": lambda: "npu:0",
    },
    "torch_npu.testing.common_distributed": {"skipIfUnsupportMultiNPU": _unchanged},
    # Neighbours of a golden file in ops-transformer, which only its tests use.
    "check_valid_param": {},
    "test": {},
    **{name: dict.fromkeys(_ATK_CLASSES, object) | {"register": _unchanged} for name in _ATK},
}


@contextlib.contextmanager
def importable() -> Iterator[None]:
    """Also lifts plain skips, most of which say that the vendor's own CI has an older CANN."""
    with contextlib.ExitStack() as stack:
        for name in _MODULES.keys() - sys.modules.keys():
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(_MODULES[name])
            stack.callback(sys.modules.pop, name)
        stack.enter_context(mock.patch.object(unittest, "skip", _unchanged))
        stack.enter_context(
            mock.patch.object(torch.npu, "set_compile_mode", _unchanged, create=True)
        )
        yield
