"""A grammar that takes over when reasoning ends, which may be in the middle of a draft."""

import re
from pathlib import Path

from tests.harness.layouts import serve
from vllm_ascend_mtp.reference.vocabulary import BOS, ids_of

DRAFTS = 3
LINES = (
    "Little Anna gave Ben two apples by the pond.\nOld Ben sent Clara three pears by the barn.\n"
)
THIRD_LINE = "Kind Clara sold David four plums by the"


def test_a_grammar_starts_at_the_end_of_reasoning_at_any_place_in_a_draft(demo_model):
    flags = "--reasoning-parser-plugin", Path(__file__).with_name("reasoner.py")
    grammar = r"\.\n[0-9]{6}"  # Its start agrees with the drafts, and the rest does not.
    story, places = [BOS, *ids_of(LINES + THIRD_LINE)], set()
    with serve(demo_model, DRAFTS, *flags, "--reasoning-parser", "until-the-mill") as server:
        for missing in range(2 + DRAFTS):
            server.rpc("watch_drafts")
            options = {"structured_outputs": {"regex": grammar}, "ignore_eos": False}
            (choice,) = server.choices(story[: len(story) - missing], 30, **options)
            assert re.fullmatch(f"[A-Za-z ]* mill{grammar}", choice["text"]), choice["text"]
            verified = server.rpc("watched_drafts")[0]
            places |= {len(story) - 1 - position for position, _ in verified}
    assert places >= set(range(1 + DRAFTS))
