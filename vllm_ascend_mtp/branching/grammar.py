"""Applies a request's grammar to each branch's text separately, leaving out the fork tokens."""

from dataclasses import replace

import numpy as np
import torch
from typing_extensions import override
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar


class BranchGrammar(StructuredOutputGrammar):
    """A root may fork anywhere. A child's fork token ends it, and so counts as the end token."""

    def __init__(self, inner: StructuredOutputGrammar, fork: int, counts_as: int | None) -> None:
        """The grammar sees `counts_as` in place of each fork token, or with None sees nothing."""
        self.inner = inner
        self._fork = fork
        self._counts_as = counts_as
        self._was_shown = bytearray()
        """For each accepted token, whether the grammar saw it. A rollback undoes only those."""

    def _is_shown(self, token: int) -> bool:
        return token != self._fork or self._counts_as is not None

    def _shown(self, tokens: list[int]) -> list[int]:
        replaced = (self._counts_as if token == self._fork else token for token in tokens)
        return [token for token in replaced if token is not None]

    @override
    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if (shown := self._shown(tokens)) and not self.inner.accept_tokens(request_id, shown):
            return False
        self._was_shown.extend(map(self._is_shown, tokens))
        return True

    @override
    def validate_tokens(self, tokens: list[int]) -> list[int]:
        valid = len(self.inner.validate_tokens(self._shown(tokens)))
        places = [place for place, token in enumerate(tokens) if self._is_shown(token)]
        return tokens[: places[valid]] if valid < len(places) else tokens

    @override
    def rollback(self, num_tokens: int) -> None:
        kept = len(self._was_shown) - num_tokens
        if shown := sum(self._was_shown[kept:]):
            self.inner.rollback(shown)
        del self._was_shown[kept:]

    @override
    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        self.inner.fill_bitmask(bitmask, batch_index)
        words, like = bitmask[batch_index].numpy().view(np.uint32), self._counts_as
        allowed = 1 if like is None else int(words[like // 32]) >> like % 32 & 1
        word, bit = divmod(self._fork, 32)
        words[word] = int(words[word]) & ~(1 << bit) | allowed << bit

    @override
    def is_terminated(self) -> bool:
        return self.inner.is_terminated()

    @override
    def reset(self) -> None:
        self.inner.reset()
        self._was_shown.clear()


def let_root_fork(root: Request, fork: int) -> None:
    """Call it once vLLM has compiled the root's grammar, if there is one."""
    wanted = root.structured_output_request
    if wanted is not None and not isinstance(wanted.grammar, BranchGrammar):
        wanted.grammar = BranchGrammar(wanted.grammar, fork, counts_as=None)


def give_child_a_grammar(
    child: Request, root: Request, fork: int, manager: StructuredOutputManager
) -> None:
    """Gives the child a fresh matcher for the root's grammar, which is already compiled."""
    if (wanted := child.structured_output_request) is None:
        return
    roots = root.structured_output_request.grammar.inner
    if isinstance(roots, XgrammarGrammar):
        fresh = replace(roots, matcher=roots.matcher.fork())
        fresh.reset()
    elif isinstance(roots, GuidanceGrammar):
        fresh = GuidanceGrammar(roots.ll_matcher.deep_copy(), roots.ll_tokenizer, roots.vocab_size)
        fresh.reset()
    else:  # Outlines cannot copy a matcher, but it caches what it has compiled.
        fresh = manager._create_grammar(child, manager._get_backend(wanted.params._backend))
    wanted.grammar = BranchGrammar(fresh, fork, counts_as=manager.tokenizer.eos_token_id)
