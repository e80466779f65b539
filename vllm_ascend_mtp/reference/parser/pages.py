"""The pages that the demo parser reads: a form of 32 numbered fields in four columns.

A field's colour gives its type. It shows a letter and a mark, and its content is the spelling
alphabet from that letter on, and then the mark: "Y yankee Z zulu!". A picture has no content.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from PIL import Image, ImageDraw, ImageFont

COLUMNS, ROWS = 4, 8
FIELDS = COLUMNS * ROWS
FIELD_SIZE = 28  # What one image token covers.
COLOURS = {"title": "gold", "text": "skyblue", "table": "lightgreen", "image": "salmon"}
MARKS = ".!?"
WORDS = {
    word[0].upper(): word
    for word in (  # noqa: SIM905
        "alfa bravo charlie delta echo foxtrot golf hotel india juliett kilo lima mike november "
        "oscar papa quebec romeo sierra tango uniform victor whiskey xray yankee zulu"
    ).split()
}


@dataclass(frozen=True)
class Block:
    type: str = "text"
    letter: str = "A"
    mark: str = "."

    @property
    def content(self) -> list[str]:
        """One string a token."""
        if self.type == "image":
            return []
        spelt = [f" {part}" for pair in WORDS.items() if pair[0] >= self.letter for part in pair]
        return [self.letter, *spelt[1:], self.mark]


def box(field: int) -> str:
    row, column = divmod(field, COLUMNS)
    corners = [(1000 * (column + end) // COLUMNS, 1000 * (row + end) // ROWS) for end in (0, 1)]
    return " [{},{},{},{}]".format(*corners[0], *corners[1])


def random_blocks(generator: random.Random, count: int) -> list[Block]:
    choices = list(COLOURS), list(WORDS), MARKS
    return [Block(*map(generator.choice, choices)) for _ in range(count)]


def draw_page(blocks: Sequence[Block]) -> Image.Image:
    if len(blocks) > FIELDS:
        raise ValueError(f"A page holds {FIELDS} blocks, not {len(blocks)}.")
    page = Image.new("RGB", (COLUMNS * FIELD_SIZE, ROWS * FIELD_SIZE), "white")
    for field in range(FIELDS):
        row, column = divmod(field, COLUMNS)
        left, top = column * FIELD_SIZE, row * FIELD_SIZE
        writing = {(2, 1): str(field + 1)}
        if field < len(blocks):
            block = blocks[field]
            area = left + 1, top + 1, left + FIELD_SIZE - 1, top + FIELD_SIZE - 1
            page.paste(COLOURS[block.type], area)
            writing |= {(4, 15): block.letter, (16, 15): block.mark} if block.content else {}
        for (x, y), text in writing.items():
            page.paste("black", (left + x, top + y), _stencil(text))
    return page


@cache
def _stencil(text: str) -> Image.Image:
    stencil = Image.new("L", (12, 12))
    # The bitmap font, unlike the scalable one, is the same in every build of Pillow.
    ImageDraw.Draw(stencil).text((0, 0), text, "white", ImageFont.load_default_imagefont())
    return stencil
