"""The possible outcomes of a vllm-ascend or CUDA setting, and the record of those applied."""

from __future__ import annotations

import logging
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from vllm.logger import init_logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger("vllm.ascend_mtp")

RECORD = "_migration_record"
"""The key in `additional_config` under which the record reaches the workers."""

Outcome = Literal["honoured", "built in", "ignored", "refused"]


class Place(Enum):
    ADDITIONAL = "--additional-config"
    TORCHAIR = "torchair_graph_config"
    BALANCE = "eplb_config"
    CHUNKS = "profiling_chunk_config"
    SPECULATIVE = "--speculative-config"
    CONNECTORS = "--kv-transfer-config"
    POOL = "the pool's settings"
    TRANSFER = "kv_connector_extra_config"
    ENVIRONMENT = "the environment"
    FLAGS = "the command line"


class Kind(NamedTuple):
    annotation: Any
    remedy: str


class Rule(NamedTuple):
    outcome: Outcome
    note: str
    """What happens, or what to use for a refused setting."""
    cost: str = ""
    """The cost of ignoring the setting, or of honouring one that is better removed."""
    becomes: str = ""
    """The key of `--additional-config` that receives the value. A dot separates nested keys."""
    kind: Kind | None = None
    """The type that the value is converted to, since it may be given as a string."""
    is_lenient: bool = False
    """Ignore an invalid value instead of refusing it, because an earlier release accepted any."""

    @property
    def text(self) -> str:
        return ". ".join(filter(None, (self.note, self.cost)))


honoured, built_in, refused = (partial(Rule, each) for each in ("honoured", "built in", "refused"))


def ignored(note: str, cost: str = "That costs nothing") -> Rule:
    return Rule("ignored", note, cost)


class Entry(NamedTuple):
    name: str
    place: str
    outcome: Outcome
    text: str


pending: list[Entry] = []
"""The entries for the current command line.

Some are recorded before a config exists to hold them.
"""

_LINES = {
    "honoured": (logging.WARNING, "Honouring %s in %s. %s."),
    "built in": (logging.INFO, "%s in %s is built in. %s."),
    "ignored": (logging.WARNING, "Ignoring %s in %s. %s."),
}


def record(place: Place, name: str, rule: Rule) -> None:
    level, line = _LINES[rule.outcome]
    logger.log(level, line, name, place.value, rule.text, stacklevel=2)
    pending.append(Entry(name, place.value, rule.outcome, rule.text))


def recorded(config: VllmConfig) -> list[Entry]:
    return [Entry(*entry) for entry in config.additional_config.get(RECORD, ())]
