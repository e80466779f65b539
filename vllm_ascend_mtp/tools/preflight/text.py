"""A report, for people."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_ascend_mtp.tools.preflight.chips import GIB
from vllm_ascend_mtp.tools.preflight.report import Report, Step

_OPERATORS_SHOWN = 4


def render(report: Report) -> str:
    return "\n".join(_lines(report))


def size(count: float) -> str:
    return f"{count / GIB:,.2f} GiB" if count >= GIB / 10 else f"{count / (1 << 20):,.2f} MiB"


def _lines(report: Report) -> Iterator[str]:
    yield f"Rank 0 on {report.chip}" + (f": {report.layout}" if report.layout else "")
    yield "Simulated on shapes alone. No figure here was measured on an NPU."
    yield from report.notes
    if memory := report.memory:
        yield "\nMemory per rank"
        yield _row("budget", f"{size(memory.budget_bytes)} of {size(memory.device_bytes)}")
        yield _row("weights", size(memory.weight_bytes))
        yield _row("working memory", size(memory.working_bytes))
        yield _row("HCCL's buffers", f"{size(memory.hccl_buffer_bytes)}, within working memory")
        yield _row("cache", f"{size(memory.cache_bytes)} in {memory.cache_blocks:,} blocks")
    if capacity := report.capacity:
        yield f"\nWhat fits in each DP rank's {capacity.cache_tokens:,} tokens of cache"
        yield _row("longest context", f"{capacity.longest_context:,}")
        batches = capacity.largest_batch.items()
        yield _row("largest batch", "; ".join(f"{most:,} at {at:,} tokens" for at, most in batches))
    if graphs := report.graphs:
        yield "\nGraphs"
        yield _row("captured", f"{graphs.count}, for batches of {graphs.batch_sizes or 'no size'}")
        yield _row("pool", size(graphs.pool_bytes))
        yield _row("streams", f"{graphs.streams} of {graphs.stream_limit}")
    for step in report.steps:
        yield from _step(step)
    yield "\nProblems" if report.problems else "\nNo problem found."
    for problem in report.problems:
        yield _row(problem.kind, f"{problem.message} [{problem.during}]")


def _step(step: Step) -> Iterator[str]:
    what = f"Decode step, batch {step.batch}"
    if step.kind == "prefill":
        what = f"Prefill of {step.tokens:,} tokens"
    yield f"\n{what}, after {step.context:,} cached" + ("" if step.fits else " (does not fit)")
    counts = (f"{count:,} {name.replace('_', ' ')}" for name, count in step.counts.items())
    yield _row("counts", ", ".join(counts))
    for sent in step.collectives:
        yield _row(
            sent.kind, f"{sent.calls:,} over {sent.ranks} ranks, {size(sent.input_bytes)} in"
        )
    moved = size(step.device_bytes)
    if floor := step.floor:
        moved += (
            f", {step.bytes_over_floor:.3f} x the floor of {size(floor.weight_bytes)} of weights "
            f"and {size(floor.cache_bytes)} of cache"
        )
    yield _row("device bytes", moved)
    largest = list(step.bytes_by_operator.items())[:_OPERATORS_SHOWN]
    yield _row("most in", ", ".join(f"{name} {size(count)}" for name, count in largest))
    yield _row("peak memory", size(step.peak_memory_bytes))
    time = step.projection
    bound = "memory" if time.memory_ms >= time.compute_ms else "compute"
    line = f"at least {time.step_ms:,.1f} ms a step ({bound} bound), {time.token_ms:.3g} ms a token"
    accepts = step.kind == "decode" and step.tokens > step.batch
    yield _row("projection", line + (" if every draft is accepted" if accepts else ""))


def _row(name: str, value: str) -> str:
    return f"  {name:<17}{value}"
