"""The two token ids that make a model fork."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_ascend_mtp.config.refusals import refuse

if TYPE_CHECKING:
    from vllm.config import ModelConfig


class Markers(NamedTuple):
    fork: int
    child: int


def markers_of(model: ModelConfig) -> Markers | None:
    ids: dict[str, Any] = {
        name: getattr(model.hf_config, name, None) for name in ("fork_token_id", "child_token_id")
    }
    if None in ids.values():
        return None
    size = model.get_vocab_size()
    for name, token in ids.items():
        if type(token) is not int or not 0 <= token < size:
            refuse(f"{name} is {token!r}", f"Give it in config.json as a token id below {size}")
    if len(set(ids.values())) == 1:
        refuse(
            "fork_token_id and child_token_id are the same token",
            "Give them different ids in config.json",
        )
    return Markers(*ids.values())
