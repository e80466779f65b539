"""A child as vLLM's scheduler and worker see it: an ordinary request."""

import copy
import random

from vllm.v1.request import Request

from vllm_ascend_mtp.branching.family import Fork, Markers


def child_request(
    request_id: str, root: Request, fork: Fork, markers: Markers, room: int, known_hashes: int
) -> Request:
    """All that the child inherits is its prompt, so its limits and penalties start afresh."""
    params = copy.copy(root.sampling_params)
    params.max_tokens = min(params.max_tokens, room)
    params.min_tokens = min(params.min_tokens, params.max_tokens)
    params.prompt_logprobs = params.prompt_logprob_token_ids = params.prompt_logprob_start = None
    params._stop_token_ids_set |= {markers.fork}
    if params.seed is not None:
        # Or the branches would draw the same random number at the same position.
        params.seed = random.Random(f"{params.seed}/{fork.number}").getrandbits(63)
    return Request(
        request_id,
        [*root.all_token_ids[: fork.position], markers.child],
        params,
        pooling_params=None,
        client_index=root.client_index,
        arrival_time=root.arrival_time,
        priority=root.priority,
        mm_features=root.mm_features,
        cache_salt=root.cache_salt,
        block_hasher=root._block_hasher,
        block_hashes=root.block_hashes[:known_hashes],
    )
