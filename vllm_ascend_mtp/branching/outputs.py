"""Converts between vLLM's engine outputs and a family's tokens."""

import numpy as np
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import LogprobsLists

from vllm_ascend_mtp.branching.family import Ending, Token


def tokens_of(output: EngineCoreOutput) -> list[Token]:
    if output.new_logprobs is None:
        return [Token(token) for token in output.new_token_ids]
    rows = zip(*output.new_logprobs[:3], strict=True)
    return [Token(*pair) for pair in zip(output.new_token_ids, rows, strict=True)]


def ending_of(output: EngineCoreOutput) -> Ending | None:
    return Ending(str(output.finish_reason), output.stop_reason) if output.finished else None


def logprobs_of(tokens: list[Token]) -> LogprobsLists | None:
    if not tokens or tokens[0].scores is None:
        return None
    id_rows, score_rows, ranks = zip(*(token.scores for token in tokens), strict=True)
    # The rows' widths differ, since each step uses the most logprobs that any request asked for.
    width = min(map(len, id_rows))
    ids, logprobs = (np.stack([row[:width] for row in rows]) for rows in (id_rows, score_rows))
    # Where the response shows the child token in place of a fork token, the two swap logprobs.
    sampled, shown = ids[:, :1], np.array([[token.id] for token in tokens], ids.dtype)
    swapped = np.where(ids == sampled, shown, np.where(ids == shown, sampled, ids))
    return LogprobsLists(swapped, logprobs, np.array(ranks))
