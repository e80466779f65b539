"""The fused operators that have a plain fallback, and those that failed the kernel check."""

from enum import StrEnum


class Form(StrEnum):
    NORM = "norm"
    NORM_TO_INT8 = "norm_to_int8"
    SWIGLU = "swiglu"
    ROPE = "rope"
    MASKED_ATTENTION = "masked_attention"
    PROLOG = "prolog"
    NZ_WEIGHTS = "nz_weights"
    SWIGLU_TO_INT8 = "swiglu_to_int8"
    DISPATCH = "dispatch"
    SHARED_IN_COMBINE = "shared_in_combine"
    LEAN_GATHER = "lean_gather"
    ALL_TO_ALL = "all_to_all"


withdrawn: dict[Form, str] = {}
"""Why each failed form is disabled. The kernel check fills this before the model is built."""
