"""What we replace in vLLM is still where we expect it, and takes what we expect."""

import inspect
import pkgutil

import pytest
from vllm.triton_utils import dispatcher

from vllm_ascend_mtp.compat.kernel_table import OVERRIDES

# A kernel's arguments arrive in order, under pointer names that would mislead in our forms.
KERNEL_PARAMETERS = {
    "_apply_grammar_bitmask_kernel": """logits_ptr logits_stride logits_indices_ptr
        cu_num_logits_ptr bitmask_ptr bitmask_stride vocab_size MASK_STRIDE BLOCK_SIZE""",
}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in found]


def stock(name):
    """vLLM's own object, even if another test has had the overrides registered."""
    target = dispatcher._registry[name][0] if name in dispatcher._registry else None
    return target or pkgutil.resolve_name(name)


@pytest.mark.parametrize("name", OVERRIDES)
def test_target_keeps_its_signature(name):
    target, short_name = stock(name), name.rpartition(".")[2]
    if short_name in KERNEL_PARAMETERS:
        assert list(dispatcher._kernel_arg_names(target)) == KERNEL_PARAMETERS[short_name].split()
    else:
        assert parameters(OVERRIDES[name]) == parameters(target)
