"""The table of what forking and P-MTP save."""

from tabulate import tabulate

from benchmarks.forking import page
from benchmarks.forking.run import Result, Setup

_PAPER = (
    "HPD-Parsing's paper measured 3.06 times the tokens a second, for forks and P-MTP over "
    "sequential decoding, on an A800 at batch 512."
)
_NAMES = {
    (False, False): "Sequential",
    (False, True): "P-MTP",
    (True, False): "Forks",
    (True, True): "Forks and P-MTP",
}


def text(setup: Setup, results: list[Result]) -> str:
    results = sorted(results, key=lambda each: (each.pages, each.forked, each.drafts))
    sequential = {each.pages: each for each in results if not (each.forked or each.drafts)}
    lines = [
        {
            "Pages at once": each.pages,
            "Decoding": _NAMES[each.forked, each.drafts > 0],
            "Steps": f"{each.steps:,}",
            "Times fewer": f"{sequential[each.pages].steps / each.steps:.1f}",
            "Eager steps": each.eager_steps,
            "Their ms": f"{each.eager_ms:,.0f}",
            "All steps, ms": f"{each.ms:,.0f} ±{each.error:.0%}",
            "Times faster": f"{sequential[each.pages].ms / each.ms:.2f}",
        }
        for each in results
    ]
    table, first = tabulate(lines, "keys", tablefmt="github", disable_numparse=True), results[0]
    return (
        f"ESTIMATES by the simulator's clock for HPD-Parsing on one {setup.chip} device, over "
        f"every step, with the vision tower and the prefill.\nAssumed: "
        f"{first.prompt_tokens:,} prompt tokens "
        f"and {first.output_tokens:,} output tokens in {setup.blocks} blocks, each of "
        f"{page.LAYOUT_TOKENS} layout tokens, a marker and {min(page.CONTENT_TOKENS)} to "
        f"{max(page.CONTENT_TOKENS)} of content. With {page.DRAFTS} drafts, a step gives a branch "
        f"{setup.accepted_length:g} tokens.\n\n{table}\n\n{_PAPER}"
    )
