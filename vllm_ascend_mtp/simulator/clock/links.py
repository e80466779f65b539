"""The collectives' entries for each number of ranks. Only A3's, up to 32 ranks, were measured."""

from collections.abc import Mapping
from dataclasses import replace

from vllm_ascend_mtp.simulator.clock.derived import A2_SLOWER, GUESS_ERROR, Entries, derived_from
from vllm_ascend_mtp.simulator.clock.entry import ChipName, Entry
from vllm_ascend_mtp.simulator.clock.forms import A2_NODE

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
RANKS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
# msmodeling's figures, at its efficiency of 0.7: 196 GB/s over seven links, and 25 between nodes.
_A2_LINK_GBPS, _A2_NETWORK_GBPS = 0.7 * 196 / 7, 0.7 * 25
_A2_NETWORK_FIXED = 30


def collectives_for(chip: ChipName, fitted: Mapping[ChipName, Mapping[str, Entry]]) -> Entries:
    entries = {}
    for kind in KINDS:
        on_a3: dict[int, Entry] = {}
        for ranks in RANKS:
            name = f"{kind}_{ranks}"
            own = fitted["A3"].get(name)
            entry = on_a3[ranks] = _in_model(own, ranks) if own else _doubled(on_a3[ranks // 2])
            entries[name] = entry if chip == "A3" else _on_a2(entry, kind, ranks)
    if chip == "A2":
        for kind in ("dispatch", "combine"):
            for ranks in RANKS[RANKS.index(A2_NODE) + 1 :]:
                entries[f"{kind}_{ranks}"] = _across_nodes(fitted["A2"][kind], ranks)
    return entries


def _in_model(entry: Entry, ranks: int) -> Entry:
    """msmodeling found 1.2 to 2.0 us more in a model at 8 ranks, and 7.7 to 14.6 at 16."""
    return replace(entry, constants={**entry.constants, "waiting": 2 if ranks <= 8 else 11})


def _doubled(half: Entry) -> Entry:
    """From 16 ranks to 32, the measured rates fall by about a fifth."""
    old = half.constants
    return derived_from(
        half,
        "the entry for half as many ranks, with 1.5 times its fixed cost and 0.8 of its rate",
        **{name: 1.5 * old[name] for name in ("fixed", "large_fixed")},
        **{name: 0.8 * old[name] for name in ("gbps", "large_gbps")},
    )


def _on_a2(on_a3: Entry, kind: str, ranks: int) -> Entry:
    """A node is a full mesh, so bandwidth grows with its ranks. Each has its own network link."""
    nodes = max(ranks // A2_NODE, 1)
    crossing = (nodes - 1) / (nodes if kind == "all_to_all" else ranks)
    gbps = 1 / (1 / (min(ranks, A2_NODE) * _A2_LINK_GBPS) + crossing / _A2_NETWORK_GBPS)
    if kind == "all_reduce":
        gbps /= 2
    old, network = on_a3.constants, _A2_NETWORK_FIXED * (nodes > 1)
    entry = derived_from(
        on_a3,
        "A3's entry, held to the rates that msmodeling gives for A2's links",
        **{name: A2_SLOWER * old[name] + network for name in ("fixed", "large_fixed")},
        **{name: min(old[name], gbps) for name in ("gbps", "large_gbps")},
    )
    return replace(entry, error=GUESS_ERROR)


def _across_nodes(in_node: Entry, ranks: int) -> Entry:
    old = in_node.constants
    entry = derived_from(
        in_node,
        "the entry for one node, with each row that leaves the node sent over the network",
        fixed=old["fixed"] + _A2_NETWORK_FIXED,
        gbps=1 / (1 / old["gbps"] + (1 - A2_NODE / ranks) / _A2_NETWORK_GBPS),
    )
    return replace(entry, error=GUESS_ERROR)
