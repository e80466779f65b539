"""A child as vLLM's scheduler and worker see it: an ordinary request."""

import copy
import random

from vllm.v1.request import Request, RequestStatus

from vllm_ascend_mtp.branching.family import Fork
from vllm_ascend_mtp.branching.records import Record
from vllm_ascend_mtp.config.fork_markers import Markers


def child_request(
    record: Record, fork: Fork, markers: Markers, room: int, known_hashes: int
) -> Request:
    """The root's tokens become the child's prompt, so its limits and penalties start afresh."""
    root = record.root
    params = copy.copy(root.sampling_params)
    params.max_tokens = min(params.max_tokens, room)
    params.min_tokens = min(params.min_tokens, params.max_tokens)
    params.prompt_logprobs = params.prompt_logprob_token_ids = params.prompt_logprob_start = None
    params._stop_token_ids_set |= {markers.fork}
    if params.seed is not None:
        # With one seed, the branches would draw the same random number at the same position.
        params.seed = random.Random(f"{params.seed}/{fork.number}").getrandbits(63)
    structured = root.structured_output_request
    child = Request(
        f"{record.trunk.request_id}-{fork.number}",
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
        # With None, vLLM looks for the end of the reasoning in the child's prompt.
        reasoning_ended=record.starts_after_reasoning or None,
        reasoning_parser_kwargs=structured and structured.reasoning_parser_kwargs,
    )
    child.kv_transfer_params = None  # Only the root is handed over.
    child.status = RequestStatus.WAITING  # It never waits for a grammar to compile.
    return child
