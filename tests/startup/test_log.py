"""The lines of vLLM's log that the plugin drops."""

import importlib
import inspect

import pytest

from vllm_ascend_mtp.compat.logs import UNTRUE


@pytest.mark.parametrize(("module", "start"), UNTRUE.items())
def test_vllm_still_writes_the_line_there(module, start):
    assert f'"{start}' in inspect.getsource(importlib.import_module(module))
