"""Checks a request against the sampler's limits. Exceeding one in the worker stops the engine."""

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

MAX_LISTED_TOKENS = 1024
# The sampler has room for 128 stop tokens, which include the model's own EOS tokens.
MAX_HELD_BACK_STOP_TOKENS = 120


def check_request(params: object) -> None:
    if not isinstance(params, SamplingParams):
        return
    for name, tokens, limit in (
        ("allowed_token_ids", params.allowed_token_ids, MAX_LISTED_TOKENS),
        ("logit_bias", params.logit_bias, MAX_LISTED_TOKENS),
        ("stop_token_ids", params.min_tokens and params.stop_token_ids, MAX_HELD_BACK_STOP_TOKENS),
    ):
        if tokens and len(tokens) > limit:
            raise VLLMValidationError(
                f"{name} lists {len(tokens)} tokens, and the limit is {limit}.", parameter=name
            )
