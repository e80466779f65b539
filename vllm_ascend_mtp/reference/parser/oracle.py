"""An fp32 reference for forked decoding and P-MTP, which runs one branch and token at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from vllm_ascend_mtp.reference.branches import Branch, GreedyForker, Markers, Parse
from vllm_ascend_mtp.reference.parser import tokens
from vllm_ascend_mtp.reference.parser.checkpoint import read_checkpoint
from vllm_ascend_mtp.reference.parser.model import PAGE_GRID, TOKENS_A_TILE, cut_tiles


class Oracle:
    def __init__(self, directory: Path) -> None:
        self.parser = read_checkpoint(directory)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)

    def parse(
        self,
        image: Image.Image,
        prompt: str = tokens.FORKED_PROMPT,
        max_tokens: int = 512,
        grid: tuple[int, int] = PAGE_GRID,
    ) -> Parse:
        """Greedy. Each branch has `max_tokens` of its own."""
        tiles = cut_tiles(image, grid)
        start = tokens.prompt_ids(self.tokenizer, prompt, len(tiles) * TOKENS_A_TILE)

        def embed(ids: Tensor) -> Tensor:
            # Only a branch's first pass holds the image, and every later one is a single token.
            return self.parser.embed(ids, tiles) if ids.numel() > 1 else self.parser.embed(ids)

        body, head = self.parser.model.language_model, self.parser.lm_head
        markers = Markers(tokens.FORK, tokens.CHILD, tokens.EOS)
        return GreedyForker(body, embed, head, self.tokenizer, markers).parse(start, max_tokens)

    def draft(
        self, branch: Branch, index: int, count: int, forced: Sequence[int] = ()
    ) -> tuple[list[int], Tensor]:
        """The head's drafts after `branch.generated[index]`, and the logits of each.

        With `forced`, the chain follows those drafts and not its own.
        """
        state, chain, logits = branch.states[index], [branch.generated[index]], []
        for step in range(count):
            state = self.parser.head(state, self.parser.embed(torch.tensor(chain[-1])))
            logits.append(self.parser.lm_head(state))
            chain.append(forced[step] if forced else int(logits[-1].argmax()))
        return chain[1:], torch.stack(logits)
