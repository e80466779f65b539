"""A worker's extension that looks at the recurrent states, and plants faults in them."""

from unittest.mock import patch

import torch
import torch_npu

from vllm_ascend_mtp.step.recurrent import RecurrentStates


def _one_token_late(*args, stock=torch_npu.npu_recurrent_gated_delta_rule, **options):
    """A row's first slot holds the state after the token that follows the last accepted one."""
    return stock(*args, **options | {"num_accepted_tokens": None})


FAULTS = {
    "one token late": (torch_npu, "npu_recurrent_gated_delta_rule", _one_token_late),
    "left in the last block": (RecurrentStates, "_follow", lambda *args: None),
}


class StateWindows:
    def block_size(self):
        return self.cache_config.block_size

    @torch.inference_mode()
    def slots_that_padding_changes(self):
        """Attention's keys and values are among the states' slots."""
        pipeline = self.model_runner.pipeline
        stores = pipeline.cache.recurrent.states, pipeline.cache.recurrent.windows
        before = [store.array.cpu().view(torch.int16) for store in stores]
        for size in pipeline.sizes:
            pipeline.run_padding(size)
        changes = (
            (store.array.cpu().view(torch.int16) != old).flatten(1).any(1).nonzero()
            for store, old in zip(stores, before, strict=True)
        )
        return torch.cat(list(changes)).unique().tolist()

    def plant(self, fault):
        self._fault = patch.object(*FAULTS[fault])
        self._fault.start()
        self.bypass_graphs(True)

    def mend(self):
        self._fault.stop()
        self.bypass_graphs(False)
