import ast
import inspect
import pkgutil

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store import worker as store_worker
from vllm.v1.worker.gpu import model_runner, model_states, structured_outputs

from vllm_ascend_mtp.compat.rebindings import REBINDINGS


@pytest.mark.parametrize("name", REBINDINGS)
def test_vllm_still_calls_each_name_that_is_rebound(name):
    owner, _, attribute = name.rpartition(".")
    assert callable(getattr(pkgutil.resolve_name(owner), attribute))
    if inspect.isclass(pkgutil.resolve_name(owner)):  # A method gets the arguments of the old one.
        stock = ast.parse(inspect.getsource(pkgutil.resolve_name(owner))).body[0].body
        (method,) = (node for node in stock if getattr(node, "name", None) == attribute)
        names = [argument.arg for argument in method.args.args]
        assert names == list(inspect.signature(REBINDINGS[name]).parameters)
        return
    if owner.startswith(f"{model_states.__name__}."):  # It is imported late, and then returned.
        assert f"return {attribute}" in inspect.getsource(model_states)
        return
    if owner == "torch.cuda":
        callers, spelling = [model_runner, structured_outputs, store_worker], name
    else:
        callers, spelling = [pkgutil.resolve_name(owner)], attribute
    nodes = [node for module in callers for node in ast.walk(ast.parse(inspect.getsource(module)))]
    assert spelling in {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
