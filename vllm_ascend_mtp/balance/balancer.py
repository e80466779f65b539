"""Runs on every rank before each step, to read the experts' load periodically and move experts.

It replaces vLLM's `EplbState`, which synchronizes with the device and moves an expert as
`weight[i]`. The schedule still comes from vLLM's flags, and the placements from vLLM's policy.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group, get_ep_group, get_pcp_group, get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.utils.math_utils import cdiv

from vllm_ascend_mtp.balance import moves
from vllm_ascend_mtp.balance.config import BalanceSettings, layout_of
from vllm_ascend_mtp.balance.files import write_load, write_placement
from vllm_ascend_mtp.balance.history import History
from vllm_ascend_mtp.balance.placement import balanced, by_rank, imbalance
from vllm_ascend_mtp.balance.slots import Slots
from vllm_ascend_mtp.balance.tally import Tally
from vllm_ascend_mtp.config.refusals import refuse

logger = init_logger("vllm.ascend_mtp")

_STEPS_A_READING = 32
_LEAST_GAIN = 0.02
"""A layer is rebalanced only if its busiest rank's load falls by this fraction. Less is noise."""


class Layer(NamedTuple):
    slots: Slots
    stacks: list[torch.Tensor]


class Balancer:
    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        """The target and the drafter must already be loaded."""
        self._settings, self._eplb = BalanceSettings.of(config), config.parallel_config.eplb_config
        self.layout = layout_of(config)
        modules = config.compilation_config.static_forward_context.values()
        self.layers = [
            Layer(module.routed_experts.slots, moves.stacks_of(module._experts))
            for module in modules
            if isinstance(module, MoERunner)
        ]
        assert [layer.slots.layer for layer in self.layers] == list(range(self.layout.layers))
        # Prefer an existing group with EP's ranks, to avoid another communicator's buffers.
        groups = get_tp_group(), get_dp_group(), get_pcp_group(), get_ep_group()
        self._group = next(group for group in groups if group.world_size == self.layout.ranks)
        self._leads = self._group.rank_in_group == 0
        self.tally = Tally(config, device)
        self.history = History(self.layout, self._eplb.window_size, self._group)
        self._steps_to_go = min(self._eplb.window_size, self._eplb.step_interval)
        self._steps_a_reading = min(_STEPS_A_READING, cdiv(self._steps_to_go, 4))
        self._unread = self._logged = self._moved = 0
        self._layers_to_go: deque[int] = deque()
        self._writer, self._writes = ThreadPoolExecutor(1), dict[str, Future[None]]()
        self.gauges: dict[str, float] = {}
        own = self.placement
        if (differing := np.flatnonzero((self._as_on_first_rank(own) != own).any(1))).size:
            refuse(
                f"rank {self._group.rank_in_group} and rank 0 have read different placements of "
                f"layer {differing[0]}",
                "Give every machine the same file",
            )

    @property
    def placement(self) -> np.ndarray:
        return np.stack([layer.slots.held for layer in self.layers])

    @property
    def is_live(self) -> bool:
        return self._settings.mode == "dynamic"

    def rehearse(self) -> None:
        """Warm up with one reading and each kind of move, using real messages and memory."""
        torch.distributed.all_reduce(self.tally.take(), group=self._group.device_group)
        for layer in self.unlike_layers() if self.is_live else ():
            self.rehearse_move(layer)

    def unlike_layers(self) -> list[int]:
        """The index of one layer for each format in which experts are stored."""
        kinds = {
            tuple((stack.shape, stack.dtype) for stack in layer.stacks): index
            for index, layer in enumerate(self.layers)
        }
        return list(kinds.values())

    def rehearse_move(self, index: int) -> None:
        """Send every slot another expert, as the largest move would, but keep the old weights."""
        old, ranks = np.arange(self.layout.slots), self.layout.ranks
        rounds = moves.rounds_between(old, np.roll(old, len(old) // ranks), ranks)
        for stack in self.layers[index].stacks:
            moves.move(stack, rounds, self._group, keep=False)

    def before_step(self, holds_prefill: bool) -> None:
        """Idle DP ranks run the same steps as busy ones, so these counters agree on all ranks."""
        if self.history.collect():
            self._report()
        if self._unread >= self._steps_a_reading:
            self._read()
        if self.is_live and self._steps_to_go <= 0:
            self._rebalance()
        phase = "prefill" if holds_prefill else "decode"
        counts = self._settings.load_collection_phase in ("all", phase)
        self.tally.switch(counts)
        self._unread += counts
        self._steps_to_go -= 1

    def _read(self) -> None:
        if self._unread:
            self.history.start_reading(self.tally.take(), self.placement, self._unread)
            self._unread = 0

    def _rebalance(self) -> None:
        waiting = self._layers_to_go
        if not waiting:
            waiting.extend(range(len(self.layers)))
        for _ in range(1 if self._eplb.use_async else len(waiting)):
            index = waiting.popleft()
            try:
                # Rank 0 decides, since others may have fewer readings or break ties differently.
                held = self._plan(index) if self._leads else self.layers[index].slots.held
                self._move(index, self._as_on_first_rank(held))
            except Exception as error:
                logger.exception("Stopping: layer %d's experts failed to move: %s", index, error)
                # vLLM would log an exception and run the next step with half of the experts moved.
                os._exit(1)
        if not waiting:
            self._steps_to_go = self._eplb.step_interval
            placement, layout = self.placement, self.layout
            self._record(
                self._settings.expert_map_record_path,
                lambda path: write_placement(path, placement, layout, older=True),
            )

    def _plan(self, index: int) -> np.ndarray:
        load, ranks = self.history.by_expert[index : index + 1], self.layout.ranks
        old = self.layers[index].slots.held[None]
        new = balanced(load, old, ranks)
        before, after = (imbalance(by_rank(load, each, ranks)) for each in (old, new))
        return (new if after < before * (1 - _LEAST_GAIN) else old)[0]

    def _move(self, index: int, held: np.ndarray) -> None:
        layer = self.layers[index]
        if rounds := moves.rounds_between(layer.slots.held, held, self.layout.ranks):
            self._read()  # The counts so far refer to the old placement.
            for stack in layer.stacks:
                moves.move(stack, rounds, self._group)
            layer.slots.assign(held)
            self._moved += sum(map(len, rounds))

    def _as_on_first_rank(self, held: np.ndarray) -> np.ndarray:
        shared = torch.tensor(held, device="cpu")
        torch.distributed.broadcast(shared, self._group.first_rank, self._group.cpu_group)
        return shared.numpy()

    def _report(self) -> None:
        loads, total = self.history.by_rank, self.history.total
        self.gauges = {
            "expert_imbalance": imbalance(loads),
            "expert_worst_layer_imbalance": max(map(imbalance, loads)),
            "experts_moved": self._moved,
        }
        self._record(self._settings.load_record_path, lambda path: write_load(path, total))
        is_due = total.steps >= self._logged + self._eplb.log_balancedness_interval
        if self._leads and self._eplb.log_balancedness and is_due:
            self._logged = total.steps
            logger.info(
                "Over the last %d steps the busiest rank's experts had %.2f times the mean load.",
                self.history.steps,
                self.gauges["expert_imbalance"],
            )

    def _record(self, name: str | None, write: Callable[[Path], None]) -> None:
        """Write the file in a thread, so that a slow or full disk does not stall a step."""

        def record(path: Path) -> None:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                write(path)
            except OSError as error:
                logger.warning_once("%s could not be written: %s.", name, error.strerror)

        if self._leads and name is not None:
            if name in self._writes:
                self._writes[name].cancel()
            self._writes[name] = self._writer.submit(record, Path(name))
