"""Drafting heads without attention. They make K drafts from one hidden state and its token."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from vllm.config import ModelConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.step.drafters.head_files import EMBEDDING, OUTPUT, HeadFiles


class Head(torch.nn.Module):
    """It is built on the host to check the files. `attach` moves it to the target's device."""

    def __init__(self, files: HeadFiles, model: ModelConfig, drafts: int) -> None:
        super().__init__()
        self._files, self._dtype, self._drafts = files, model.dtype, drafts
        self._hidden, self._vocabulary = model.get_hidden_size(), model.get_vocab_size()

    def attach(self, target: Any) -> None:
        self._logits = target.logits_processor
        self.to(target.lm_head.weight.device, self._dtype)
        del self._files

    def _weight(self, name: str, *shape: int | None) -> torch.nn.Parameter:
        return torch.nn.Parameter(self._files.get(name, *shape), requires_grad=False)

    def _checked_table(self, name: str) -> Tensor:
        return self._files.get(name, self._vocabulary, self._hidden)

    def _table(self, kind: type, name: str, targets: Any) -> Any:
        """Loads a TP-sharded table.

        It reuses the target's if the files have none or an equal one.
        """
        if name not in self._files.tensors:
            return targets
        with targets.weight.device:
            table = kind(self._vocabulary, self._hidden, params_dtype=self._dtype)
        table.weight_loader(table.weight, self._checked_table(name))
        return targets if torch.equal(table.weight, targets.weight) else table


class RecurrentHead(Head):
    """P-MTP: one MLP, fed its own state and its own draft."""

    def __init__(self, files: HeadFiles, model: ModelConfig, drafts: int) -> None:
        super().__init__(files, model, drafts)
        hidden = self._hidden
        self._epsilon = model.hf_text_config.rms_norm_eps
        self.state_gain = self._weight("mtp.pre_fc_norm_hidden.weight", hidden)
        self.token_gain = self._weight("mtp.pre_fc_norm_embedding.weight", hidden)
        self.join = self._weight("mtp.fc.weight", hidden, 2 * hidden)
        gate = self._weight("mtp.gate_proj.weight", None, hidden)
        up = self._weight("mtp.up_proj.weight", len(gate), hidden)
        self.gate_up = torch.nn.Parameter(torch.cat([gate, up]), requires_grad=False)
        self.down = self._weight("mtp.down_proj.weight", hidden, len(gate))
        self.gain = self._weight("mtp.norm.weight", hidden)
        for name in files.tensors.keys() & {EMBEDDING, OUTPUT}:
            self._checked_table(name)

    def attach(self, target: Any) -> None:
        self.embedding = self._table(VocabParallelEmbedding, EMBEDDING, target.model.embed_tokens)
        self.output = self._table(ParallelLMHead, OUTPUT, target.lm_head)
        super().attach(target)

    def forward(self, states: Tensor, tokens: Tensor) -> Tensor:
        drafts = []
        for _ in range(self._drafts):
            both = (states, self.state_gain), (self.embedding(tokens), self.token_gain)
            normed = [torch_npu.npu_rms_norm(*pair, self._epsilon)[0] for pair in both]
            joined = F.linear(torch.cat(normed, dim=1), self.join)
            change = F.linear(torch_npu.npu_swiglu(F.linear(joined, self.gate_up)), self.down)
            states = torch_npu.npu_add_rms_norm(change, joined, self.gain, self._epsilon)[0]
            tokens = self._logits.get_top_tokens(self.output, states)
            drafts.append(tokens)
        return torch.stack(drafts, dim=1)


class MedusaHeads(Head):
    """One stack of residual layers for each draft, all on the same state."""

    def __init__(self, files: HeadFiles, model: ModelConfig, drafts: int) -> None:
        super().__init__(files, model, drafts)
        if drafts > (heads := files.count("blocks")):
            refuse(
                f"num_speculative_tokens is {drafts}, and {files.place} has {heads} Medusa heads",
                f"Use {heads} or fewer",
            )
        depth = max(files.count(f"blocks.{head}") for head in range(heads))
        self.stacks = torch.nn.ModuleList(
            torch.nn.ModuleList(self._layer(f"blocks.{head}.{layer}") for layer in range(depth))
            for head in range(drafts)
        )
        # Heads without their own output layers were trained with a shared one.
        self._outputs = [OUTPUT] * drafts
        if files.count("outputs"):
            self._outputs = [f"outputs.{head}.weight" for head in range(drafts)]
        for name in self._outputs:
            if name != OUTPUT or name in files.tensors:
                self._checked_table(name)

    def _layer(self, name: str) -> torch.nn.Linear:
        layer = torch.nn.Linear(self._hidden, self._hidden, bias=False, device="meta")
        layer.weight = self._weight(f"{name}.weight", self._hidden, self._hidden)
        if any(each.endswith(".bias") for each in self._files.tensors):
            layer.bias = self._weight(f"{name}.bias", self._hidden)
        return layer

    def attach(self, target: Any) -> None:
        tables = {
            name: self._table(ParallelLMHead, name, target.lm_head)
            for name in dict.fromkeys(self._outputs)
        }
        self.outputs = torch.nn.ModuleList(map(tables.__getitem__, self._outputs))
        super().attach(target)

    def forward(self, states: Tensor, tokens: Tensor) -> Tensor:
        drafts = []
        stack: Any
        for stack, output in zip(self.stacks, self.outputs, strict=True):
            ahead = states
            for layer in stack:
                ahead = ahead + F.silu(layer(ahead))
            drafts.append(self._logits.get_top_tokens(output, ahead))
        return torch.stack(drafts, dim=1)


def read_head(spec: Any) -> Head:
    files = HeadFiles.find(spec.model, spec.revision)
    kind = RecurrentHead if files.is_recurrent else MedusaHeads
    return kind(files, spec.target_model_config, spec.num_speculative_tokens)
