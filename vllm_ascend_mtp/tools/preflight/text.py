"""Formats a preflight report as text."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_ascend_mtp.tools.preflight.chips import GIB
from vllm_ascend_mtp.tools.preflight.report import Report, Step

_OPERATORS_SHOWN = 4
_COSTS_SHOWN = 5


def render(report: Report) -> str:
    return "\n".join(_lines(report))


def size(count: float) -> str:
    return f"{count / GIB:,.2f} GiB" if count >= GIB / 10 else f"{count / (1 << 20):,.2f} MiB"


def title(step: Step) -> str:
    what = f"Decode step, batch {step.batch}"
    if step.kind == "prefill":
        what = f"Prefill of {step.tokens:,} tokens"
        what += f" in {step.batch} prompts" if step.batch > 1 else ""
    return f"{what}, after {step.context:,} cached" + ("" if step.fits else " (does not fit)")


def _lines(report: Report) -> Iterator[str]:
    ranks = "A rank of each stage" if report.stages else "Rank 0"
    yield f"{ranks} on {report.chip}" + (f": {report.layout}" if report.layout else "")
    yield "Simulated on shapes alone. Every time is an estimate: none was measured on an NPU."
    if report.steps:
        yield from _answers(report)
    if report.notes or report.ignored or report.built_in or report.eager_drafter:
        yield ""
    yield from report.notes
    for each in report.ignored:
        yield f"{each.setting} in {each.place} is ignored. {each.reason}."
    if report.built_in:
        yield f"These are built in: {', '.join(report.built_in)}."
    if saved := report.eager_drafter:
        yield (
            f"Removing enforce_eager from --speculative-config would save {saved.launches:,} "
            f"launches in the first decode step below: about {saved.host_ms:,.1f} ms of the "
            f"host's time, and {saved.step_ms:,.1f} ms of the step's."
        )
    if report.stages:
        yield "\nStages (the step below is the slowest's)"
    for number, stage in enumerate(report.stages):
        room, time = stage.memory, stage.prefill.estimate
        yield _row(
            f"stage {number}",
            f"{stage.layers} layers, {size(room.weight_bytes)} of weights, room for "
            f"{room.cache_tokens:,} tokens, {time.step_ms:,.1f} ms a step",
        )
    if memory := report.memory:
        yield "\nMemory per rank" + (" of the fullest stage" if report.stages else "")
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
    if balance := report.balance:
        yield "\nExpert balance"
        without = (
            f", and {balance.unplaced_skew:.2f} without the placement"
            if balance.unplaced_skew
            else ""
        )
        yield _row("busiest rank", f"{balance.skew:.2f} times the mean load{without}")
        if balance.move_bytes is not None:
            cost = f"about {balance.move_ms:,.1f} ms and {size(balance.move_bytes)}"
            yield _row("a layer's move", f"{cost}, if every slot changes")
    for step in report.steps:
        yield from _step(step)
    yield "\nProblems" if report.problems else "\nNo problem found."
    for problem in report.problems:
        yield _row(problem.kind, f"{problem.message} [{problem.during}]")


def _answers(report: Report) -> Iterator[str]:
    yield ""
    yield _row("does it fit", _fit(report))
    for step in sorted(report.steps, key=lambda step: step.kind != "prefill"):
        time = step.estimate
        if step.kind == "prefill":
            tokens = step.context + step.tokens // step.batch
            load = f"{step.batch} x {tokens:,} prompt tokens"
            name, value = "first token", f"{time.first_token_ms:,.0f} ms"
        else:
            load = f"batch {step.batch} at {step.context:,} tokens"
            name, value = "time per token", f"{time.token_ms:,.1f} ms"
        rate = f"{time.tokens_per_second_per_card:,.0f} tokens/s a card"
        room = "" if step.fits else ", which does not fit"
        yield _row(name, f"about {value} (±{time.error:.0%}) and {rate}, for {load}{room}")
    if report.stages:
        yield _row("largest costs", f"{_costs(report.steps[0])}, in the slowest stage")
        return
    yield _row("assuming", f"{report.acceptance:.3g} tokens a decode step (see --acceptance)")
    yield _row("largest costs", f"{_costs(report.steps[0])}, in the first decode step below")


def _fit(report: Report) -> str:
    if any(problem.kind == "memory" for problem in report.problems):
        return "no: see the problems at the end"
    assert report.capacity is not None
    batches = report.capacity.largest_batch.items()
    held = " or ".join(f"{most:,} requests of {at:,} tokens" for at, most in batches)
    return f"yes: each DP rank's cache holds {held}"


def _costs(step: Step) -> str:
    largest = list(step.estimate.ms_by_operator.items())[:_COSTS_SHOWN]
    return ", ".join(f"{name.removeprefix('npu_')} {ms:,.1f} ms" for name, ms in largest)


def _step(step: Step) -> Iterator[str]:
    time = step.estimate
    yield f"\n{title(step)}"
    yield _row(
        "estimate",
        f"{time.step_ms:,.1f} ms (±{time.error:.0%}): the device is busy for {time.device_ms:,.1f} "
        f"with {time.kernels:,} kernels, and the host for {time.host_ms:,.1f}",
    )
    if time.unplaced_step_ms is not None:
        yield _row("no placement", f"{time.unplaced_step_ms:,.1f} ms")
    yield _row("unmeasured", f"{time.unmeasured_share:.0%} of that time")
    yield _row("largest costs", _costs(step))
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
    least = step.projection
    bound = "memory" if least.memory_ms >= least.compute_ms else "compute"
    yield _row("roofline", f"at least {least.step_ms:,.1f} ms a step ({bound} bound)")


def _row(name: str, value: str) -> str:
    return f"  {name:<17}{value}"
