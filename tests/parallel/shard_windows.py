"""A worker's extension, for looking at sharded weights and spoiling them."""

import torch

from vllm_ascend_mtp.sharding import group

group.MOST_TOKENS = 100  # What only a long prompt on many ranks would reach.


class ShardWindows:
    def weight_sizes(self):
        """Of the target and the drafter, by the names in the checkpoint."""
        context = self.model_runner.pipeline.context
        return {
            name.replace(".mtp_block.", "."): weight.numel()
            for model in (context.model, context.draft_model)
            for name, weight in model.named_parameters()
        }

    def negate_second_shard(self, layer):
        if torch.distributed.get_rank() == 1:
            self.model_runner.model.get_submodule(layer).weight.data.neg_()
