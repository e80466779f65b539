"""The baseline for a test that measures the device's memory."""

import gc

import torch


def memory_baseline():
    """Frees earlier tests' garbage first, or a collection during the work would lower the count."""
    gc.collect()
    torch.npu.reset_peak_memory_stats()
    return torch.npu.memory_allocated()
