"""Counts a step's rows as it is scheduled, so that children never push it out of the graphs.

With an MTP layer a child's first step has two tokens, and so two rows. A branch that resumes after
a preemption may have up to a block of them.
"""

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.utils.math_utils import cdiv

from vllm_ascend_mtp.graphs.sizes import graph_sizes


class RowBudget:
    def __init__(self, config: VllmConfig, has_recurrent_layers: bool) -> None:
        scheduler = config.scheduler_config
        has_graphs = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        # Recurrent layers take a prompt's tokens in order, in an eager pass.
        self._applies = has_graphs and not has_recurrent_layers
        self._width = 1 + config.num_speculative_tokens
        self._largest = graph_sizes(config)[-1]
        self._beside_a_full_batch = self._largest - scheduler.max_num_seqs
        self._may_chunk = scheduler.enable_chunked_prefill
        self.start_step(running=0)

    def start_step(self, running: int) -> None:
        self._left = self._largest - running
        self._is_eager = not self._applies
        self._holds_a_child = False

    @property
    def is_used_up(self) -> bool:
        """Whether one more request would make a step with children in it eager."""
        return self._holds_a_child and self._left <= 0 and not self._is_eager

    def mark_eager(self) -> None:
        """Marks the step as eager, after which children no longer have to wait for rows."""
        self._is_eager = True

    def count(self, tokens: int, is_new: bool) -> None:
        """Take rows for `tokens` of a prompt. A running request has its last row already."""
        self._left -= is_new + cdiv(tokens - 1, self._width)
        self._is_eager |= self._left < 0

    def fit(self, tokens: int, is_new: bool) -> int:
        """Take rows for as many of a child's `tokens` as fit, and return how many that is."""
        most = 1 + max(self._left - is_new, 0) * self._width
        self._holds_a_child = True
        if tokens > most and not self._is_eager:
            if self._may_chunk:
                tokens = most
            elif cdiv(tokens - 1, self._width) <= self._beside_a_full_batch:
                self._left = 0  # It is sure to fit in a step that admits it first.
                return 0
        self.count(tokens, is_new)
        return tokens
