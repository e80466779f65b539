"""Tries the published commands: `python -m tests.migration.check [--preflight [TEXT]]`.

Each is configured as `vllm serve` would configure it, at its model's real size. `--preflight` also
runs one rank of each layout whose source holds TEXT, and keeps the result in `preflights.json`.
"""

import argparse
import contextlib
import io
import json
import logging
import os
import shlex
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from vllm.logger import suppress_logging

from benchmarks import models
from tests.harness.command import config_of
from tests.harness.program import run_module
from tests.migration.published import FILE, commands
from vllm_ascend_mtp.config.outcomes import recorded
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.quantization.description import DESCRIPTION, Description
from vllm_ascend_mtp.tools.preflight.configuration import stage_model
from vllm_ascend_mtp.tools.preflight.examination import reason_of
from vllm_ascend_mtp.tools.preflight.typical import typical_description

PREFLIGHTS = FILE.with_name("preflights.json")


class Verdict(NamedTuple):
    refusal: str = ""
    layout: str = ""
    """All that decides what a rank computes and holds."""
    drafts_eagerly: bool = False
    """Although the target's steps replay from graphs."""
    ignored: tuple[str, ...] = ()


def make_model(root, command):
    folder = root / f"{command.model}-{command.weights}"
    if not folder.exists():
        folder.mkdir()
        (bare := root / "bare.json").write_text(json.dumps(sizes := getattr(models, command.model)))
        stage_model(bare, folder)
        if command.weights != "BF16":
            description = typical_description(sizes, command.weights)
            (folder / DESCRIPTION).write_text(json.dumps(description))
    return folder


@cache
def verdicts():
    reading_once = patch.object(Description, "find", staticmethod(cache(Description.find)))
    with tempfile.TemporaryDirectory() as root, reading_once:
        return [(each, _configure(make_model(Path(root), each), each)) for each in commands()]


def _configure(model, command):
    if command.chip == "950":
        return Verdict("It is for Ascend 950.")
    with (
        patch.dict(os.environ, command.environment),
        patch("vllm.config.ReasoningConfig.initialize_token_ids"),  # There is no tokenizer.
        suppress_logging(logging.WARNING),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        try:
            config = config_of(model, *shlex.split(command.flags))
        except ValueError as error:
            return Verdict(reason_of(error).removeprefix("vllm-ascend-mtp: "))
        except SystemExit:
            return Verdict("vLLM cannot parse it.")
    has_graphs = bool(config.compilation_config.cudagraph_mode)
    eager = has_graphs and getattr(config.speculative_config, "enforce_eager", False)
    ignored = tuple(entry.name for entry in recorded(config) if entry.outcome == "ignored")
    return Verdict("", _layout(command, config), bool(eager), ignored)


def _layout(command, config):
    parallel, scheduler, settings = (
        config.parallel_config,
        config.scheduler_config,
        Settings.of(config),
    )
    facts = {
        "role": getattr(config.kv_transfer_config, "kv_role", "").removeprefix("kv_"),
        "DP": parallel.data_parallel_size,
        "TP": parallel.tensor_parallel_size,
        "PP": parallel.pipeline_parallel_size - 1 and parallel.pipeline_parallel_size,
        "DCP": parallel.decode_context_parallel_size - 1 and parallel.decode_context_parallel_size,
        "EP": parallel.enable_expert_parallel,
        "slots": parallel.enable_eplb and f"+{parallel.eplb_config.num_redundant_experts}",
        "K": config.num_speculative_tokens,
        "graphs": bool(config.compilation_config.cudagraph_mode),
        "length": config.model_config.max_model_len,
        "requests": scheduler.max_num_seqs,
        "tokens": scheduler.max_num_batched_tokens,
        "memory": config.cache_config.gpu_memory_utilization,
        "buffer": command.environment.get("HCCL_BUFFSIZE"),
        "int8_latents": config.cache_config.cache_dtype == "int8",
        "int8_indexers": config.attention_config.indexer_kv_dtype == "int8",
        "shared_selections": "index_topk_freq" in command.flags,
        "lm_head": settings.finegrained_tp_config.by_part.get("lmhead"),
        "flashcomm": settings.enable_flashcomm1 and parallel.data_parallel_size == 1,
        "whole_prompts": not settings.enable_dsa_cp,
        "plain_prolog": not settings.enable_mlapo,
    }
    named = [name if fact is True else f"{name}={fact}" for name, fact in facts.items() if fact]
    return " ".join([command.model, command.weights, command.chip, *named])


def preflight(command):
    with tempfile.TemporaryDirectory() as root:
        model, flags = make_model(Path(root), command), shlex.split(command.flags)
        arguments = "preflight", model, "--chip", command.chip, "--json", *flags
        run = run_module("vllm_ascend_mtp.cli", *arguments, env=command.environment, cwd=root)
    assert run.stdout, run.stderr
    return json.loads(run.stdout)


def preflights():
    """Each layout's problems, when it was last run."""
    return json.loads(PREFLIGHTS.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preflight", nargs="?", const="", metavar="TEXT")
    wanted, tried = parser.parse_args().preflight, verdicts()
    layouts = {verdict.layout for _, verdict in tried}
    known = {layout: found for layout, found in preflights().items() if layout in layouts}
    done = {""}
    for command, verdict in tried:
        if wanted is not None and wanted in command.source and verdict.layout not in done:
            done.add(verdict.layout)
            known[verdict.layout] = [each["message"] for each in preflight(command)["problems"]]
            PREFLIGHTS.write_text(json.dumps(known, indent=1, sort_keys=True) + "\n")
        problems = known.get(verdict.layout)
        state = "is accepted" if problems is None else " ".join(problems) or "passes preflight"
        print(f"{command.source}: {verdict.refusal or state}", flush=True)


if __name__ == "__main__":
    main()
