"""vLLM's flags and vllm-ascend's keys come to one set of settings."""

import shlex

import pytest
from transformers import DeepseekV3Config

from tests.harness.command import config_of
from tests.migration.commands import drafts, flag
from vllm_ascend_mtp.balance.config import BalanceSettings, layout_of, starting_placement
from vllm_ascend_mtp.balance.files import write_placement
from vllm_ascend_mtp.balance.placement import Layout
from vllm_ascend_mtp.config.outcomes import recorded

EP8 = "--enable-expert-parallel --data-parallel-size 8"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16", num_nextn_predict_layers=1
    ).save_pretrained(folder)
    return folder


def configure(model, command):
    # Without a value of its own, vLLM would write into the default of the parser that tests share.
    fresh = "--eplb-config.log_balancedness false"
    config = config_of(model, *shlex.split(f"{command} {fresh} {drafts(1)}"))
    config.__post_init__()  # As the engine's own process does.
    return config


def keys(**given):
    return flag("additional", eplb_config=given)


@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        ("--enable-eplb", ("dynamic", 256, 1000, 3000)),
        ("--enable-eplb --data-parallel-size 288", ("dynamic", 288, 1000, 3000)),
        (f"--enable-eplb {keys(mode='static')}", ("static", 256, 1000, 3000)),
        (keys(num_redundant_experts=16), ("static", 272, 1000, 3000)),
        (f"--enable-eplb {keys(num_redundant_experts=8)}", ("dynamic", 264, 1000, 3000)),
        (keys(dynamic_eplb="true", algorithm_execution_interval=5), ("dynamic", 256, 600, 605)),
        (keys(expert_map_record_path="map.json"), ("dynamic", 256, 1000, 3000)),
    ],
)
def test_what_a_command_asks_for(model, command, wanted):
    config = configure(model, f"{EP8} {command}")
    eplb, slots = config.parallel_config.eplb_config, layout_of(config).slots
    assert (BalanceSettings.of(config).mode, slots, eplb.window_size, eplb.step_interval) == wanted
    assert config.speculative_config.resolved_draft_num_redundant_experts == slots - 256


def test_a_file_gives_the_number_of_slots_and_is_checked_before_any_worker_starts(model, tmp_path):
    layout, file = Layout(256, 264, 8, 58, 1), tmp_path / "placement.json"
    write_placement(file, placement := layout.in_order()[:, ::-1], layout)
    command = f"{EP8} {keys(expert_map_path=str(file))}"
    assert (starting_placement(configure(model, command)) == placement).all()
    with pytest.raises(ValueError, match="layer 0 has 8 redundant experts, and the server has 16"):
        configure(model, f"{command} --enable-eplb --eplb-config.num_redundant_experts 16")
    with pytest.raises(ValueError, match="would skip experts"):
        configure(model, f"{command} --enable-ep-weight-filter")
    placement[57, 8] = 0
    write_placement(file, placement, layout)
    with pytest.raises(ValueError, match="layer 57 lacks expert 255"):
        configure(model, command)


def test_keys_that_ask_for_nothing_or_can_have_no_effect_still_start(model):
    assert not configure(model, f"{EP8} {keys(dynamic_eplb=False)}").parallel_config.enable_eplb
    alone = configure(model, keys(dynamic_eplb=True))
    (entry,) = recorded(alone)
    assert (entry.name, alone.parallel_config.enable_eplb) == ("eplb_config", False)
    assert "expert parallelism" in entry.text


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (keys(num_redundant_experts=3), "do not divide among 8 ranks. Use 8 redundant"),
        (keys(num_redundant_experts=-8), "Use a whole number, 0 or more"),
        (keys(dynamic_eplp=True), 'Did you mean "dynamic_eplb"'),
        (keys(dynamic_eplb="yes"), "Use true or false"),
        (keys(mode="live"), 'Use "static" or "dynamic"'),
        (keys(mode="static", dynamic_eplb=True), "both to move experts and to keep them"),
        (keys(expert_map_path="a.json", expert_placement_path="b.json"), "two values"),
        (keys(expert_map_path="missing.json"), "missing.json cannot be read"),
        (keys(load_record_path=f"{__file__}/load.json"), "a folder that can be written to"),
        (flag("additional", eplb_config=True), "must be an object"),
        ("--enable-eplb --eplb-config.policy stair", "no EPLB policy 'stair'"),
        ("--enable-eplb --eplb-config.draft_num_redundant_experts 8", "like the other layers"),
        ("--enable-eplb --pipeline-parallel-size 2", "not supported with pipeline parallelism"),
        ("--data-parallel-size 288", "or --enable-eplb for redundant experts"),
        (
            f"--enable-eplb --eplb-config.num_redundant_experts 8 {keys(num_redundant_experts=16)}",
            "has 8 redundant experts, but eplb_config has 16",
        ),
    ],
)
def test_what_is_refused(model, command, cause):
    with pytest.raises(ValueError, match=cause):
        configure(model, f"{EP8} {command}")
