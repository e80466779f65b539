"""The judge, as tests share it."""

from functools import cache

from vllm_ascend_mtp.reference.judge import MARGIN, Judge


class RememberingJudge(Judge):
    """Servers in different layouts are sent the same prompts, and mostly give the same text."""

    def __init__(self, model, margin=MARGIN):
        super().__init__(model, margin)
        self._replay = cache(super().replay)

    def replay(self, prompt_ids, output_ids, *limits, **named_limits):
        return self._replay(tuple(prompt_ids), tuple(output_ids), *limits, **named_limits)
