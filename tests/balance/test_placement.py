"""Placements, the rounds of a move, the files, and the command that joins them."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

from vllm_ascend_mtp import cli
from vllm_ascend_mtp.balance.files import (
    Load,
    read_load,
    read_placement,
    write_load,
    write_placement,
)
from vllm_ascend_mtp.balance.moves import rounds_between
from vllm_ascend_mtp.balance.placement import Layout, balanced, by_rank, imbalance

SMALL = Layout(experts=4, slots=6, ranks=2, target_layers=2, draft_layers=1)
HELD = [[0, 1, 2, 3, 0, 1], [3, 2, 1, 0, 3, 2], [1, 2, 3, 0, 1, 2]]


def uneven(layout, seed=0):
    return (
        1000 * np.random.default_rng(seed).lognormal(size=(layout.layers, layout.experts))
    ).astype(int)


def older(layers=HELD[:2]):
    def layer(index, held):
        ranks = [{"device_id": r, "device_expert": held[3 * r : 3 * r + 3]} for r in range(2)]
        return {"layer_id": index, "device_count": 2, "device_list": ranks}

    listed = [layer(*each) for each in enumerate(layers)]
    return {"moe_layer_count": len(layers), "layer_list": listed}


def newer(target=HELD[:2], draft=HELD[2:], experts=4, **top):
    def part(layers):
        counts = {"num_logical_experts": experts, "num_redundant_experts": 2}
        return counts | {"physical_to_logical_map": layers}

    return {"version": 1, "ep_size": 2, "target": part(target), "draft": part(draft)} | top


def saved(folder, content, **options):
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    (file := folder / "file.json").write_text(text, **options)
    return file


def test_imbalance_is_of_each_layers_own_busiest_rank():
    load, placement = np.array([[6, 0, 2], [0, 8, 0]]), np.array([[0, 1, 2, 0], [0, 1, 2, 2]])
    assert by_rank(load, placement, 2).tolist() == [[3, 5], [8, 0]]
    assert imbalance(by_rank(load, placement, 2)) == (5 + 8) / (4 + 4)
    assert imbalance(np.zeros((2, 2))) == 1


@pytest.mark.parametrize(("experts", "slots", "ranks"), [(4, 8, 2), (16, 24, 4), (256, 288, 32)])
def test_a_placement_has_every_expert_and_none_twice_on_a_rank(experts, slots, ranks):
    layout = Layout(experts, slots, ranks, 20, 0)
    load = uneven(layout)
    load[0, 1], load[1] = 10**7, 0  # One expert that deserves every slot, and an idle layer.
    placement = balanced(load, layout.in_order(), ranks)
    for held in placement:
        assert set(held) == set(range(experts))
        assert all(len(set(own)) == len(own) for own in held.reshape(ranks, -1))
    assert imbalance(by_rank(load[2:], placement[2:], ranks)) < 1.1
    assert (balanced(load, placement, ranks) == placement).all()


@pytest.mark.parametrize(("experts", "slots", "ranks"), [(8, 12, 2), (32, 36, 4), (256, 320, 320)])
def test_the_rounds_of_a_move_bring_each_slot_its_expert(experts, slots, ranks):
    random = np.random.default_rng(0)
    old, new = (random.permutation(np.r_[:experts, [hot] * (slots - experts)]) for hot in (0, 1))
    held = {(*divmod(slot, slots // ranks), False): expert for slot, expert in enumerate(old)}
    rounds = rounds_between(old, new, ranks)
    for sends in rounds:
        for places in zip(*sends, strict=True):
            assert len({place.rank for place in places}) == len(sends)
        held |= {target: held[source] for source, target in sends}
    ends = {place[:2]: expert for place, expert in sorted(held.items())}
    assert list(ends.values()) == new.tolist()
    assert sum(map(len, rounds)) == (old != new).sum()
    assert len(rounds) <= 2 * slots // ranks + np.log2(slots - experts + 1)


def test_both_forms_read_alike_as_windows_saves_them_and_are_written_back(tmp_path):
    for content in older(HELD), newer():
        file = saved(tmp_path, content, encoding="utf-8-sig", newline="\r\n")
        assert read_placement(file, SMALL).tolist() == HELD
        assert read_placement(file, SMALL._replace(draft_layers=0)).tolist() == HELD[:2]
        write_placement(file, np.array(HELD), SMALL, older="layer_list" in content)
        assert json.loads(file.read_text()) == content


@pytest.mark.parametrize("content", [older(), newer() | {"draft": None}])
def test_an_mtp_layer_that_is_left_out_keeps_the_default_order(tmp_path, content):
    assert read_placement(saved(tmp_path, content), SMALL)[2].tolist() == [0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (older([HELD[0], [0, 1, 1, 3, 0, 1]]), "layer 1 lacks expert 2"),
        (newer(draft=[[0, 0, 0, 1, 2, 2]]), "the MTP layer lacks expert 3"),
        (newer([HELD[0], [0, 1, 2, 3, 4, 0]]), "layer 1 holds expert 4, and the model's last is 3"),
        (newer(draft=[[0, 1, 2, 3]]), "MTP layer has 0 redundant experts, and the server has 2"),
        (older([HELD[0], HELD[1][:5]]), "rank 1 of layer 1 has 2 experts, and rank 0 has 3"),
        (older([HELD[0], [0, 1, 2, 3, -1, 0]]), "rank 1 of layer 1 does not hold a list"),
        (newer([HELD[0], [0, 1, 2, 3, 0.5, 0]]), 'layer 1 of "target" is not a list of experts'),
        (older(HELD[:1]), "its layer count is 1, and the model has 2"),
        (newer(HELD[:1]), 'count of "target" is 1, and the model has 2'),
        (older() | {"moe_layer_count": 3}, "not the 2 layers that it lists"),
        (newer(ep_size=3), "it is for 3 ranks, and this layout has 2"),
        (newer(experts=5), "it is for 5 experts"),
        (newer(version=2), "it has version 2"),
        (newer(ep_size="2"), '"ep_size" is missing, or is not a whole number'),
        ({"target": 1, "version": 1}, '"physical_to_logical_map" of "target" is missing'),
        ([], 'neither "target" nor "layer_list"'),
        ("", "not valid JSON"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"file.json.*{cause}"):
        read_placement(saved(tmp_path, content), SMALL)


def test_the_command_plots_a_load_and_places_it_on_other_ranks(tmp_path, capfd):
    layout = Layout(64, 64, 4, 3, 1)
    load, output, plot = (tmp_path / name for name in ("load.json", "out.json", "plot.svg"))
    write_load(load, Load(layout, tokens := uneven(layout), 1000))
    assert read_load(load).layout == layout
    flags = f"--ranks 8 --redundant 16 --output {output} --plot {plot}"
    assert cli.main(["balance", str(load), *flags.split()]) == 0
    layout = layout._replace(ranks=8, slots=80)
    before, after = (
        imbalance(by_rank(tokens, each, 8))
        for each in (layout.in_order(), read_placement(output, layout))
    )
    assert after < 1.05 < 1.5 < before
    said = capfd.readouterr().out
    assert f"default order  {before:.2f}" in said
    assert f"this placement   {after:.2f}" in said
    shapes = [each.tag.rpartition("}")[2] for each in ElementTree.parse(plot).getroot()]
    assert shapes.count("rect") > tokens.size


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({}, "--redundant 1", "do not divide among 2 ranks. Use 2 redundant"),
        ({}, "--redundant 6", "more slots than there are experts"),
        ({}, "--ranks 0", "two or more ranks"),
        ({}, "--output {}", "would overwrite"),
        ({}, "--plot {}.png", "must end in .svg"),
        ({"version": 2}, "", "it has version 2"),
        ({"target_tokens": [[1, 2, 3, 4], [1]]}, "", "layer 1 is not a count of tokens"),
        ({"target_tokens": [[0] * 4], "draft_tokens": [[0] * 4]}, "", "no token yet"),
    ],
)
def test_the_command_refuses_what_it_cannot_use(tmp_path, capfd, change, flags, cause):
    write_load(file := tmp_path / "file.json", Load(SMALL, uneven(SMALL), 1))
    saved(tmp_path, json.loads(file.read_text()) | change)
    assert cli.main(["balance", str(file), *flags.format(file).split()]) == 1
    assert cause in capfd.readouterr().err
