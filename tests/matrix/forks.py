"""Makes the storyteller fork at one of its verbs, and finds the branches in its response."""

from vllm_ascend_mtp.reference.vocabulary import ids_of

# With one verb for another a child's story is well formed, so the model has no near-ties in it.
FORK, CHILD = ids_of(" sold gave")


def branches(judge, prompt, merged, max_tokens):
    """`(prompt, output)` for the root and for each child.

    A fork shows as the child token, and a child's last fork token does not show. The reference
    says where they were, and is judged with the rest of the tokens.
    """
    root, children, rest = [], [], list(merged)
    while rest:
        token = rest.pop(0)
        if token == CHILD and judge.logprobs(prompt + root)[-1].argmax() == FORK:
            token, start = FORK, [*prompt, *root, CHILD]
            best = judge.logprobs(start + rest[: max_tokens - 1])[len(start) - 1 :].argmax(-1)
            length = [*best.tolist(), FORK].index(FORK)
            children.append((start, [*rest[:length], FORK][:max_tokens]))
            del rest[:length]
        root.append(token)
    assert len(root) == max_tokens
    return [(prompt, root), *children]
