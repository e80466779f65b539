import ast
import inspect
import pkgutil

import pytest
from vllm.v1.worker.gpu import model_runner, structured_outputs

from vllm_ascend_mtp.rebinding import REBINDINGS


@pytest.mark.parametrize("name", REBINDINGS)
def test_vllm_still_calls_each_name_that_is_rebound(name):
    owner, _, attribute = name.rpartition(".")
    assert callable(getattr(pkgutil.resolve_name(owner), attribute))
    if owner == "torch.cuda":
        callers, spelling = [model_runner, structured_outputs], name
    else:
        callers, spelling = [pkgutil.resolve_name(owner)], attribute
    nodes = [node for module in callers for node in ast.walk(ast.parse(inspect.getsource(module)))]
    assert spelling in {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
