"""Makes the storyteller fork at one of its verbs, and finds the branches in its response."""

from vllm_ascend_mtp.reference.vocabulary import ids_of

# With one verb for another a child's story is well formed, so the model is seldom in doubt in it.
FORK, CHILD = ids_of(" sold gave")


def branches(judge, prompt, merged, max_tokens):
    """`(prompt, output)` for the root and for each child.

    A fork shows as the child token, and a child's last fork token does not show. The reference
    says where they may have been. Where it is in doubt, the reading that it likes best is taken,
    and is judged with the rest of the tokens. If no reading fits, one fork may be where the
    reference has none, and the judge then counts that token as wrong.
    """

    def shortfall(reading):
        return sum(sum(judge.replay(*branch).shortfalls) for branch in reading)

    def readings(wrong_forks):
        return list(_readings(judge, prompt, [], list(merged), max_tokens, wrong_forks))

    found = readings(wrong_forks=0) or readings(wrong_forks=1)
    assert found, f"no reading gives the root {max_tokens} tokens"
    return found[0] if len(found) == 1 else min(found, key=shortfall)


def _readings(judge, prompt, root, rest, max_tokens, wrong_forks):
    if CHILD not in rest:
        if len(root + rest) == max_tokens:
            yield [(prompt, root + rest)]
        return
    at = rest.index(CHILD)
    root, rest = root + rest[:at], rest[at + 1 :]
    likely = _likely(judge, prompt + root)[-1]
    if likely[CHILD] or not likely[FORK]:
        yield from _readings(judge, prompt, [*root, CHILD], rest, max_tokens, wrong_forks)
    wrong_forks -= not likely[FORK]
    if wrong_forks >= 0:
        start = [*prompt, *root, CHILD]
        for length in _child_lengths(judge, start, rest[:max_tokens], max_tokens):
            child = start, [*rest[:length], FORK][:max_tokens]
            later = _readings(judge, prompt, [*root, FORK], rest[length:], max_tokens, wrong_forks)
            yield from ([whole_root, child, *others] for whole_root, *others in later)


def _child_lengths(judge, start, rest, max_tokens):
    rows = _likely(judge, start + rest[: max_tokens - 1])[len(start) - 1 :]
    for length, likely in enumerate(rows):
        if likely[FORK]:
            yield length
            if length == len(rest) or not likely[rest[length]]:
                return
    yield len(rest)


def _likely(judge, tokens):
    logprobs = judge.logprobs(tokens)
    return logprobs >= logprobs.amax(-1, keepdim=True) - judge.margin
