"""One group's transport. Every message carries a description of the call that sent it."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vllm_ascend_mtp.simulator import runtime
from vllm_ascend_mtp.simulator.hccl import buffers
from vllm_ascend_mtp.simulator.rules import ContractError, require

SOURCE = "torch_npu/csrc/distributed/ProcessGroupHCCL.cpp"

_WARM_UP = "this plugin's warm-up rule"
# Gloo aborts on a message larger than its receiver expects. So the first one has a fixed limit,
# and a body that does not fit follows only after both sides have agreed on its size.
_HEADER_BYTES = 512
_INLINE_BYTES = 1 << 18

_communicators: "weakref.WeakValueDictionary[str, Communicator]" = weakref.WeakValueDictionary()
_serials = itertools.count()


def find_communicator(name: str) -> "Communicator":
    """The communicator that `get_hccl_comm_name` gave this name."""
    require(name in _communicators, f"no live communicator is named {name!r}", SOURCE)
    return _communicators[name]


@functools.cache
def _loopback() -> Any:
    return dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")


def _connect(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._threads, options._timeout = [_loopback()], 1, timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


class Communicator:
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, options: buffers.Options
    ) -> None:
        self.name = f"hccl_{next(_serials)}"
        self.rank = rank
        self.size = size
        self._largest_message: int | None = None
        self._options = options
        self.buffer_mb = 0
        self.release_buffers: Callable[[], object] = lambda: None
        self.exchanges = 0
        self._timeout_s = runtime.settings().hccl_timeout_s
        self._inboxes: dict[int, Tensor] = {}
        has_peers = size > 1 and not runtime.alone.is_set()
        self._gloo: Any = _connect(store, rank, size, timeout) if has_peers else None
        _communicators[self.name] = self

    def admit(self, call: str, message_bytes: int) -> None:
        """Check, as a call is issued, that HCCL has nothing left to set up for it."""
        largest = self._largest_message
        if largest is None and torch.accelerator.current_stream().is_capturing():
            raise ContractError(
                f"{call} is the first use of {self.name}, and a communicator cannot be set up "
                "during a capture; run it once beforehand",
                _WARM_UP,
            )
        if largest is not None and message_bytes <= largest:
            return
        if runtime.serving.is_set():
            carried = "nothing" if largest is None else f"at most {largest} bytes"
            raise ContractError(
                f"{call} of {message_bytes} bytes came after serving began, and {self.name} "
                f"carried {carried} in warm-up",
                _WARM_UP,
            )
        if largest is None:  # torch_npu creates a communicator at its group's first use.
            self.buffer_mb = self._options.buffer_mb()
            self.release_buffers = weakref.finalize(self, buffers.hold(self.buffer_mb))
        self._largest_message = message_bytes

    def exchange(
        self, call: str, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]
    ) -> None:
        """Send and fill host tensors, by rank. Every rank named must describe the same `call`."""
        self.exchanges += 1
        deadline = time.monotonic() + self._timeout_s
        peers = sorted({*outgoing, *incoming} - {self.rank})
        bodies = {peer: _bytes_of(outgoing.get(peer)) for peer in peers}
        inboxes = {peer: self._inbox(peer) for peer in peers}
        envelopes = {peer: _envelope(call, body) for peer, body in bodies.items()}
        self._transfer(call, envelopes, inboxes, deadline)

        received, late = {}, {}
        for peer, inbox in inboxes.items():
            size = incoming[peer].nbytes if peer in incoming else 0
            self._compare(call, size, peer, inbox)
            if size > _INLINE_BYTES:
                received[peer] = late[peer] = torch.empty(size, dtype=torch.uint8)
            elif size > 0:
                received[peer] = inbox[_HEADER_BYTES : _HEADER_BYTES + size]
        large = {peer: body for peer, body in bodies.items() if body.numel() > _INLINE_BYTES}
        self._transfer(call, large, late, deadline)

        if self.rank in incoming:
            received[self.rank] = _bytes_of(outgoing[self.rank]).clone()
        for peer, body in received.items():
            if body.numel() > 0:
                incoming[peer].copy_(body.view(incoming[peer].dtype).view(incoming[peer].shape))

    def _inbox(self, peer: int) -> Tensor:
        if peer not in self._inboxes:
            self._inboxes[peer] = torch.empty(_HEADER_BYTES + _INLINE_BYTES, dtype=torch.uint8)
        return self._inboxes[peer]

    def _transfer(
        self, call: str, sent: Mapping[int, Tensor], filled: Mapping[int, Tensor], deadline: float
    ) -> None:
        pending = []
        try:
            for peer, buffer in filled.items():
                pending.append((peer, self._gloo.recv([buffer], peer, 0)))
            for peer, buffer in sent.items():
                pending.append((peer, self._gloo.send([buffer], peer, 0)))
            for peer, work in pending:  # noqa: B007  (the error names the peer)
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
        except RuntimeError as error:
            late = time.monotonic() >= deadline - 0.01
            fate = f"did not join it within {self._timeout_s:g} s" if late else "has gone away"
            raise ContractError(
                f"every rank must issue each collective: {self._issued(call)}, "
                f"and rank {peer} {fate}",
                SOURCE,
            ) from error

    def _compare(self, call: str, expected_bytes: int, peer: int, inbox: Tensor) -> None:
        header = inbox[:_HEADER_BYTES].numpy().tobytes()
        size = int.from_bytes(header[:8], "little")
        if header[8:] != _padded(call):
            theirs = header[8:].decode().rstrip()
            raise ContractError(
                f"ranks must issue the same collectives in the same order: {self._issued(call)}, "
                f"but rank {peer} issued {theirs}",
                SOURCE,
            )
        if size != expected_bytes:
            raise ContractError(
                f"ranks must agree on message sizes: {self._issued(call)} and expects "
                f"{expected_bytes} bytes, but rank {peer} sends {size}",
                SOURCE,
            )

    def _issued(self, call: str) -> str:
        caller = f"rank {self.rank} of {self.size}"
        return f"{caller} issued {call} as call {self.exchanges} on {self.name}"


def _bytes_of(tensor: Tensor | None) -> Tensor:
    if tensor is None or tensor.numel() == 0:
        return torch.empty(0, dtype=torch.uint8)
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _padded(call: str) -> bytes:
    return call.encode().ljust(_HEADER_BYTES - 8)[: _HEADER_BYTES - 8]


def _envelope(call: str, body: Tensor) -> Tensor:
    header = np.frombuffer(body.numel().to_bytes(8, "little") + _padded(call), dtype=np.uint8)
    inline = body if body.numel() <= _INLINE_BYTES else body[:0]
    return torch.from_numpy(np.concatenate([header, inline.numpy()]))
