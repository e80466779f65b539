"""Classic Medusa heads under the name that P-MTP uses, and heads that cannot work."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.harness.command import config_of
from tests.harness.layouts import PCP2, TP2
from tests.harness.server import mtp
from tests.harness.trial import check_decoding_stays_in_graphs
from tests.parser.client import FEW_SLOTS, check_pages, medusa, page, parse, serve
from vllm_ascend_mtp.reference.parser import tokens

HEADS, HIDDEN = 3, 64


@pytest.fixture
def classic(tmp_path):
    """Under the names of Medusa's own `medusa_lm_head.pt`."""
    torch.manual_seed(0)
    tensors = {}
    for head in range(HEADS):
        tensors[f"{head}.0.linear.weight"] = 0.2 * torch.randn(HIDDEN, HIDDEN)
        tensors[f"{head}.0.linear.bias"] = torch.randn(HIDDEN)
        tensors[f"{head}.1.weight"] = 0.1 * torch.randn(len(tokens.IDS), HIDDEN)
    torch.save(tensors, tmp_path / "medusa_lm_head.pt")
    return tensors


@pytest.mark.ranks
@pytest.mark.parametrize("layout", [TP2, PCP2], ids=["TP", "PCP"])
def test_classic_heads_draft_as_their_formula_says_on_two_ranks(
    demo_parser, oracle, classic, tmp_path, layout
):
    image = page(2, seed=40)
    root = oracle.parse(image, tokens.PLAIN_PROMPT).root
    with serve(demo_parser, *FEW_SLOTS, *layout, *medusa(HEADS, tmp_path)) as server:
        server.rpc("watch_drafts")
        assert (
            parse(server, image, tokens.PLAIN_PROMPT)["choices"][0]["token_ids"] == root.generated
        )
        verified = server.rpc("watched_drafts")[0][: len(root.generated) - 1]
        check_pages(server, oracle, [6], seed=41)
        check_decoding_stays_in_graphs(server, ranks=2)
    assert len(verified) > 20
    for position, drafts in verified:
        state = root.states[position - len(root.start)]
        for head, draft in enumerate(drafts):
            linear = classic[f"{head}.0.linear.weight"], classic[f"{head}.0.linear.bias"]
            logits = classic[f"{head}.1.weight"] @ (state + F.silu(F.linear(state, *linear)))
            assert logits.max() - logits[draft] < 0.25


def configure(model, *flags):
    return config_of(model, "--trust-remote-code", *flags)


def test_more_drafts_than_classic_heads_are_refused(demo_parser, classic, tmp_path):
    with pytest.raises(ValueError, match=r"has 3 Medusa heads\. Use 3 or fewer"):
        configure(demo_parser, *medusa(4, tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda head, name: head.pop(name), "lacks the tensor mtp.fc.weight"),
        (
            lambda head, name: head.update({name: head[name][:8]}),
            r"shape \[8, 128\], not \[64, 128",
        ),
        (lambda head, name: head.clear(), "neither a P-MTP head"),
    ],
)
def test_a_wrong_head_is_refused_by_name(demo_parser, tmp_path, change, message):
    head = load_file(demo_parser / "P-MTP/model.safetensors")
    change(head, "language_model.mtp.fc.weight")
    save_file(head, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        configure(demo_parser, *medusa(2, tmp_path))


def test_a_missing_head_is_refused(demo_parser, tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        configure(demo_parser, *medusa(2, tmp_path / "P-MTP"))


def test_registering_medusa_leaves_mtp_as_it_is(demo_model):
    for flags in (
        mtp(2),
        ("--speculative-config", f'{{"model": "{demo_model}", "num_speculative_tokens": 2}}'),
    ):
        assert config_of(demo_model, *flags).speculative_config.custom_method is None
