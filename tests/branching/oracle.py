"""Forked decoding done plainly: each branch alone, with no cache and no scheduler."""

from dataclasses import dataclass


@dataclass
class Answer:
    merged: list
    reason: str
    branches: list
    """`(start, generated)` of the root, and then of each child that had room."""


def answer(decode, prompt, max_tokens, fork, child, stops, max_length, max_children=None):
    """`decode(start, limit, stops)` gives a sequence's next tokens, up to a stop or the limit."""

    def run(start, stops):
        limit = min(max_tokens, max_length - len(start))
        generated = decode(start, limit, stops) if limit else []
        if generated:
            result.branches.append((start, generated))
        if not generated or generated[-1] not in stops:
            result.reason = "length"
        return generated

    result, children = Answer([], "stop", []), 0
    root = run(prompt, stops - {fork})
    for index, token in enumerate(root):
        if token != fork:
            result.merged.append(token)
        elif children == max_children:
            result.reason = "length"
            break
        else:
            children += 1
            content = run([*prompt, *root[:index], child], stops | {fork})
            result.merged += [child, *(each for each in content if each != fork)]
    return result
