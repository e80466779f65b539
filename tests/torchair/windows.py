"""A worker extension that shows what was compiled, and the batches that decode steps ran."""

import torch


class Windows:
    def watch_batches(self):
        self.batches = set()

        def note(step, rows):
            if not step.holds_prefill:
                lens = step.batch.query_lens.tolist()
                self.batches.add((*lens, *[0] * (step.size - len(lens))))

        self.watch_steps(note)

    def query_lengths(self):
        """Of every batch since `watch_batches`, with 0 for a padding request."""
        return sorted(self.batches)

    def traced_graphs(self):
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]
