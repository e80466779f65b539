"""What we replace in vLLM is still where we expect it, and takes what we expect."""

import inspect
import pkgutil

import pytest
from vllm.triton_utils import dispatcher

from vllm_ascend_mtp.compat.block_table import TensorBlockTables
from vllm_ascend_mtp.compat.kernel_table import OVERRIDES
from vllm_ascend_mtp.sampling.thinking_budget import TensorThinkingBudgetState

# A kernel's arguments arrive in order, under pointer names that would mislead in our forms.
KERNEL_PARAMETERS = {
    "_apply_write_kernel": """output_ptr output_stride write_indices_ptr write_starts_ptr
        write_contents_ptr write_cu_lens_ptr write_group_ids_ptr BLOCK_SIZE MULTI_GROUP""",
    "_apply_grammar_bitmask_kernel": """logits_ptr logits_stride logits_indices_ptr
        cu_num_logits_ptr bitmask_ptr bitmask_stride vocab_size MASK_STRIDE BLOCK_SIZE""",
    "_flatten_sampled_kernel": """flat_sampled_ptr sampled_ptr sampled_stride num_sampled_ptr
        cu_num_logits_ptr""",
    "_prepare_decode_inputs_kernel": """draft_tokens_ptr draft_tokens_stride target_seq_lens_ptr
        num_rejected_ptr input_ids_ptr positions_ptr sample_src_positions_ptr query_start_loc_ptr
        seq_lens_ptr max_model_len max_num_reqs BLOCK_SIZE ADVANCE_DRAFT_POSITIONS""",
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


@pytest.mark.parametrize("subclass", [TensorBlockTables, TensorThinkingBudgetState])
def test_overridden_methods_keep_their_signatures(subclass):
    public = [name for name in vars(subclass) if not name.startswith("_")]
    assert public
    for name in public:
        assert parameters(getattr(subclass, name)) == parameters(getattr(subclass.__base__, name))


def test_every_block_table_method_that_reads_pointers_is_overridden():
    methods = inspect.getmembers(TensorBlockTables.__base__, inspect.isfunction)
    readers = {name for name, method in methods if "_ptrs" in inspect.getsource(method)}
    assert readers
    assert readers <= set(vars(TensorBlockTables))
