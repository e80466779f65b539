"""The grid of tiles, and vLLM's counts of what it gives."""

import os
import random
import subprocess
import sys

import pytest
import torch
from PIL import Image
from vllm import EngineArgs
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

from tests.harness.server import ROOT, SIMULATE
from vllm_ascend_mtp.reference.parser.model import TILE, TOKENS_A_TILE, cut_tiles
from vllm_ascend_mtp.vision.tiling import choose_grid

# Width, height and the most tiles; the grid by area; vLLM's own grid.
GRIDS = [
    (514, 64, 24, (8, 1), (8, 1)),
    (760, 865, 24, (2, 2), (4, 5)),
    (248, 193, 24, (5, 4), (5, 4)),
    (720, 1150, 24, (2, 3), (3, 5)),
    (1087, 3602, 24, (2, 10), (2, 7)),
    (448, 448, 24, (1, 1), (1, 1)),
    (1000, 1000, 24, (2, 2), (3, 3)),
    (2240, 2240, 24, (5, 5), (4, 4)),
    (1240, 1754, 24, (2, 3), (2, 3)),
    (2480, 3508, 24, (4, 6), (4, 6)),
    (1700, 2200, 24, (4, 5), (3, 4)),
    (1920, 1080, 24, (5, 3), (5, 3)),
    (1200, 1000, 24, (2, 2), (5, 4)),
    (4000, 3000, 24, (4, 3), (4, 3)),
    (3000, 100, 24, (2, 1), (24, 1)),
    (100, 3000, 24, (1, 7), (1, 24)),
    (2400, 500, 24, (6, 1), (5, 1)),
    (2480, 3508, 12, (2, 3), (2, 3)),
    (1920, 1080, 6, (1, 7), (2, 1)),
    (1920, 1080, 1, (1, 1), (1, 1)),
]


def configure(model, **arguments):
    return EngineArgs(str(model), trust_remote_code=True, **arguments).create_engine_config()


@pytest.fixture(scope="module")
def config(internvl):
    return configure(internvl, limit_mm_per_prompt={"image": 1})


@pytest.fixture(scope="module")
def info(config):
    return MULTIMODAL_REGISTRY.get_processing_info(config.model_config)


@pytest.mark.parametrize(("width", "height", "most", "by_area", "stock"), GRIDS)
def test_the_grid_and_the_placeholders_of_a_size(
    info, monkeypatch, width, height, most, by_area, stock
):
    assert choose_grid(width, height, most) == by_area
    for switch, (columns, rows) in {"true": by_area, "": stock}.items():
        monkeypatch.setenv("MAX_PATCHES_WITH_RESIZE", switch)
        processor = info.get_hf_processor(image_size=448, max_dynamic_patch=most)
        count = info.get_num_image_tokens(
            image_width=width, image_height=height, processor=processor
        )
        assert count == 256 * (columns * rows + (columns * rows > 1))


def test_only_a_thumbnail_gives_the_grid_a_tile_more():
    assert choose_grid(2240, 2240) == (5, 5)
    assert choose_grid(2240, 2240, thumbnail=False) == (4, 4)


@pytest.mark.parametrize("arguments", [(0, 5), (5, -1), (5, 5, 0)])
def test_an_impossible_size_is_an_error(arguments):
    with pytest.raises(ValueError, match=r"at least one pixel|No grid has"):
        choose_grid(*arguments)


def test_importing_it_needs_no_device():
    code = "import sys, vllm_ascend_mtp.vision.tiling; sys.exit('torch' in sys.modules)"
    environment = {name: value for name, value in os.environ.items() if name != SIMULATE}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, check=True)


def test_the_tiles_are_those_that_were_counted(info, monkeypatch):
    monkeypatch.setenv("MAX_PATCHES_WITH_RESIZE", "true")
    processor, rng = info.get_hf_processor(), random.Random(0)
    for _ in range(40):
        width, height = (round(2 ** rng.uniform(0, 9.5)) for _ in range(2))
        image = Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height))
        tiles = processor.image_processor(image)["pixel_values_flat"]
        expected = cut_tiles(image, choose_grid(width, height, tile_size=TILE))
        torch.testing.assert_close(tiles, expected)
        assert len(tiles) * TOKENS_A_TILE == info.get_num_image_tokens(
            image_width=width, image_height=height, processor=processor
        )


@pytest.mark.parametrize(("switch", "tiles"), [("true", 26), ("True", 26), ("1", 26), ("0", 25)])
def test_memory_is_profiled_with_the_largest_image(config, monkeypatch, switch, tiles):
    monkeypatch.setenv("MAX_PATCHES_WITH_RESIZE", switch)
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    assert budget.mm_max_toks_per_item == {"image": tiles * TOKENS_A_TILE}
    (_, item), *_ = budget.get_dummy_encoder_profile_inputs()
    assert len(item["pixel_values_flat"].data) == tiles


def test_a_switch_that_is_neither_on_nor_off_is_refused(internvl, monkeypatch):
    monkeypatch.setenv("MAX_PATCHES_WITH_RESIZE", "ture")
    with pytest.raises(ValueError, match=r"'ture'\. Set it to true or false"):
        configure(internvl)
