"""Computes the expected response of a text model that forks, in fp32."""

from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from vllm_ascend_mtp.reference.branches import GreedyForker, Markers, Parse
from vllm_ascend_mtp.reference.judge import Judge


class TextOracle:
    def __init__(self, directory: Path) -> None:
        self.judge = Judge(directory)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)

    def parse(self, prompt_ids: Sequence[int], max_tokens: int = 128) -> Parse:
        """Greedy. Each branch has `max_tokens` of its own."""
        target = self.judge.target
        body, config = target.model, target.config
        markers = Markers(config.fork_token_id, config.child_token_id, config.eos_token_id)
        forker = GreedyForker(body, body.embed_tokens, target.lm_head, self.tokenizer, markers)
        return forker.parse(list(prompt_ids), max_tokens)
