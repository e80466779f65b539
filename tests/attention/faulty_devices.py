"""Workers whose device, on the last rank only, mishandles attention's full mask."""

import torch
import torch_npu

from tests.harness.worker import ObservedWorker

NAME = "npu_fused_infer_attention_score_v2"


def ignore(mask):
    return None


def ignore_past_key_512(mask):
    return mask & (torch.arange(mask.shape[-1], device=mask.device) < 512)


def reject(mask):
    raise RuntimeError("call aclnnFusedInferAttentionScoreV4 failed")


def reject_for_several_queries(mask):
    return reject(mask) if mask.shape[-2] > 1 else mask


def faulty_attention(fault):
    stock = getattr(torch_npu, NAME)

    def spoil(operator):
        def call(**arguments):
            if arguments["sparse_mode"] == 0 and arguments.get("atten_mask") is not None:
                arguments["atten_mask"] = fault(arguments["atten_mask"])
            return operator(**arguments)

        return call

    attention = spoil(stock)
    attention.out = spoil(stock.out)
    return attention


class IgnoringWorker(ObservedWorker):
    fault = staticmethod(ignore)

    def init_device(self):
        if self.rank == self.parallel_config.world_size - 1:
            setattr(torch_npu, NAME, faulty_attention(self.fault))
        super().init_device()

    def lengths(self):
        return self.model_runner.settings.lengths


class RejectingWorker(IgnoringWorker):
    fault = staticmethod(reject)
