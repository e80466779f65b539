"""How a prompt's time and memory grow with its length, beside the work that it takes."""

from typing import Any

from tabulate import tabulate

from benchmarks.estimates.cases import GROWING, Case

_ACTIVE_PARAMETERS = 37e9  # DeepSeek-V3's, for each token.


def operations(case: Case) -> float:
    """Of the products with the weights, and of causal attention with expanded heads."""
    model = case.config
    head = model["qk_nope_head_dim"] + model["qk_rope_head_dim"] + model["v_head_dim"]
    pair = 2 * head * model["num_attention_heads"] * model["num_hidden_layers"]
    return 2 * _ACTIVE_PARAMETERS * case.tokens + pair * case.tokens**2 / 2


def text(estimates: dict[str, dict[str, Any]]) -> str:
    known = [(case, estimates[case.name]) for case in GROWING if case.name in estimates]
    lines = [
        {
            "Prompt": f"{case.tokens:,}",
            "First token, s": f"{ours['first_token_ms'] / 1000:,.2f}",
            "Over the shortest": f"{ours['first_token_ms'] / known[0][1]['first_token_ms']:,.1f}",
            "Operations over the shortest": f"{operations(case) / operations(known[0][0]):,.1f}",
            "Peak beside weights and cache, GiB": f"{ours['working_gib']:.2f}",
        }
        for case, ours in known
    ]
    return tabulate(lines, "keys", tablefmt="github", disable_numparse=True)
