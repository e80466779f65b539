"""Seeded inputs for the cases, on whichever device and kernels the process has."""

from types import SimpleNamespace

import numpy as np
import torch

MAX_REQS = 9
MAX_LEN = 48
VOCAB = 77  # not a whole number of bitmask words
TRIALS = 3


def keep_buffers_on(device, patch=setattr):
    """Put vLLM's staging buffers on `device`, as a worker's start-up would."""
    # Not at the top: vLLM settles on Triton or its placeholder when it is first imported.
    from vllm.platforms import current_platform
    from vllm.utils import torch_utils
    from vllm.v1.worker.gpu import buffer_utils

    patch(current_platform, "device_type", device)
    patch(torch_utils, "PIN_MEMORY", device != "cpu")
    patch(buffer_utils, "is_pin_memory_available", lambda: device != "cpu")
    patch(buffer_utils, "is_uva_available", lambda: False)


class Bench:
    def __init__(self, trial, device, probe=None):
        self.trial = trial
        self.rng = np.random.default_rng(trial)
        self.device = torch.device(device)
        self.probe = probe
        self.host_waits = 0

    def run(self, function, *args, **kwargs):
        """Call the code under test, counting its host waits."""
        probe = self.probe
        before = probe.counts()["host_waits"] if probe else 0
        result = function(*args, **kwargs)
        if probe:
            self.host_waits += probe.counts()["host_waits"] - before
        return result

    def tensor(self, values, dtype=torch.int32):
        return torch.tensor(np.asarray(values), dtype=dtype).to(self.device)

    def ints(self, low, high, *shape, dtype=torch.int32):
        return self.tensor(self.rng.integers(low, high, shape), dtype)

    def choices(self, options, dtype=torch.float32):
        """One value for each request slot, with every option present."""
        return self.tensor(self.rng.permutation(np.resize(options, MAX_REQS)), dtype)

    def logits(self, rows, dtype=torch.float32):
        values = self.rng.normal(0, 2, (rows, VOCAB))
        values[self.rng.random(values.shape) < 0.1] = -np.inf
        return self.tensor(values, dtype)

    def batch(self, lengths):
        """Requests in shuffled slots with `lengths` rows each, and the rows packed."""
        lengths = np.asarray(lengths)
        slots = self.rng.permutation(MAX_REQS)[: len(lengths)]
        boundaries = np.concatenate(([0], lengths.cumsum()))
        offsets = np.concatenate([np.arange(length) for length in lengths])
        return SimpleNamespace(
            lengths=lengths,
            slots=slots,
            size=len(lengths),
            rows=int(lengths.sum()),
            offsets_np=offsets,
            boundaries_np=boundaries,
            idx_mapping=self.tensor(slots, torch.int64),
            boundaries=self.tensor(boundaries),
            padded_boundaries=self.tensor(np.pad(boundaries, (0, 2), mode="edge")),
            expanded=self.tensor(slots.repeat(lengths), torch.int64),
            offsets=self.tensor(offsets),
        )

    def verify_batch(self):
        """Rows of logits: no drafts in one trial, the most that are allowed in another."""
        return self.batch([[1, 4, 2, 4, 3, 1], [1] * MAX_REQS, [16, 2]][self.trial])

    def by_slot(self, batch, values):
        """Per-request `values` in their slots, with junk in the free ones."""
        state = self.rng.integers(1, MAX_LEN, MAX_REQS)
        state[batch.slots] = values
        return self.tensor(state)
