"""A worker extension that shows what was compiled, and the batches that decode steps ran."""

import torch


class Windows:
    def watch_batches(self):
        step, self.batches = self.model_runner.decode_step, set()
        verify = step.verify

        def watched(batch):
            self.batches.add(tuple(batch.query_lens.tolist()))
            verify(batch)

        step.verify = watched

    def query_lengths(self):
        """Of every batch since `watch_batches`, with 0 for a padding request."""
        return sorted(self.batches)

    def traced_graphs(self):
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]
