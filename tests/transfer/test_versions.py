"""Messages without a version are served, and later versions and other caches are not."""

from dataclasses import make_dataclass, replace

import msgspec
import pytest

from vllm_ascend_mtp.transfer.mapping import Holding
from vllm_ascend_mtp.transfer.messages import (
    VERSION,
    Directory,
    Identity,
    require_able,
    require_known,
    version_for,
)

OURS = Identity("bfloat16", 128, "DeepseekV3ForCausalLM 0123", VERSION)
Unversioned = make_dataclass("Unversioned", [("dtype", str), ("block_size", int), ("model", str)])


def sent(message, read_as):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=read_as)


def test_a_peer_without_versions_is_understood_and_understands():
    theirs = sent(OURS, Unversioned)
    OURS.require_of_decoder(sent(theirs, Identity))
    require_known(sent({"layout": [], "workers": {}}, Directory).version, "prefill")


def test_a_later_version_is_refused():
    with pytest.raises(ValueError, match=f"decode server's messages have version {VERSION + 1}"):
        OURS.require_of_decoder(sent(replace(OURS, version=VERSION + 1), Identity))


def test_only_a_pipeline_needs_version_2():
    unstaged = make_dataclass("Unstaged", [("first_head", int), ("heads", int)])
    plain, stages = (Holding(), Holding()), (Holding(), Holding(stage=1))
    assert sent(sent(plain, tuple[unstaged, ...]), tuple[Holding, ...]) == plain
    assert (version_for(plain), version_for(stages)) == (1, 2)
    require_able(2, stages)
    for version in 0, 1:
        require_able(version, plain)
        with pytest.raises(ValueError, match="cannot pull from a pipeline"):
            require_able(version, stages)
