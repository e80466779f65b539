"""`vllm-ascend-mtp demo-model`."""

import argparse
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from vllm_ascend_mtp.tools.commands import CommandError

if TYPE_CHECKING:
    from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint

SUMMARY = "train a small model with an MTP layer on the CPU, in a few minutes"
PARSER = "page-parser"
HYBRIDS = "qwen3.5", "qwen3.5-moe", "qwen3.5-parser", "qwen3-next"
FAMILIES = (
    *("deepseek-v3", "deepseek-v3-wide", "deepseek-v3-skewed"),
    *("deepseek-v3.2", "deepseek-v3.2-wide"),
    *("glm-4", "glm-4-lite", "glm-5.2", "glm-5.2-wide"),
    PARSER,
    *HYBRIDS,
)
DENSE_MLA = "deepseek-v3", "deepseek-v3-wide", "glm-4-lite"
MARKUPS = "deepseek-v3", "deepseek-v3.1", "deepseek-v3.2", "glm"
QUANTIZED_TYPES = "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", type=Path, help="a new or empty directory")
    parser.add_argument(
        "--family", choices=FAMILIES, default=FAMILIES[0], help="default: %(default)s"
    )
    parser.add_argument(
        "--base",
        metavar="DEMO",
        type=Path,
        help="a trained demo to compute the model from: qwen3.5 for the Qwen families, "
        "and deepseek-v3 for the others",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="train a DeepSeek or GLM demo in a third of the time, on short chats only",
    )
    parser.add_argument(
        "--chat", choices=MARKUPS, help="make it think and call a tool, in this model's markup"
    )
    parser.add_argument(
        "--quantize",
        nargs="?",
        choices=QUANTIZED_TYPES,
        const=QUANTIZED_TYPES[0],
        help="save it in ModelSlim's format (default type: %(const)s)",
    )
    parser.add_argument(
        "--cache-scales",
        action="store_true",
        help="with --quantize, add the scales that dense MLA needs for --kv-cache-dtype int8",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.family == PARSER and (arguments.base or arguments.quantize or arguments.chat):
        raise CommandError(f"{PARSER} cannot be used with --base, --quantize or --chat.")
    if arguments.quick and (arguments.base or arguments.family in (PARSER, *HYBRIDS)):
        raise CommandError(
            "--quick shortens the training of a DeepSeek or GLM demo. "
            "It cannot be used with another family, or with --base, which trains nothing."
        )
    if arguments.family in HYBRIDS and arguments.chat:
        raise CommandError(f"--chat is for the DeepSeek and GLM demos, not {arguments.family}.")
    if arguments.cache_scales and not (arguments.quantize and arguments.family in DENSE_MLA):
        raise CommandError(f"--cache-scales needs --quantize, and one of {', '.join(DENSE_MLA)}.")
    # On a busy machine, threads that spin while they wait make training many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    write = _write_hybrid if arguments.family in HYBRIDS else _write_deepseek_or_glm
    with _atomic_directory(arguments.directory) as staging:
        if arguments.family == PARSER:
            _write_parser(staging)
        elif arguments.quantize is None:
            write(arguments, staging)
        else:
            from vllm_ascend_mtp.reference.quantize import quantize

            with tempfile.TemporaryDirectory(dir=staging.parent) as in_bf16:
                write(arguments, Path(in_bf16))
                quantize(
                    Path(in_bf16), staging, arguments.quantize, cache_scales=arguments.cache_scales
                )
    print(f"Saved the demo model in {arguments.directory}")
    return 0


def _write_parser(directory: Path) -> None:
    from vllm_ascend_mtp.reference.parser.checkpoint import write_checkpoint
    from vllm_ascend_mtp.tools.demo.parser_training import train

    write_checkpoint(train(), directory)


def _write_deepseek_or_glm(arguments: argparse.Namespace, directory: Path) -> None:
    from vllm_ascend_mtp.tools.demo import training
    from vllm_ascend_mtp.tools.demo.chat import add_chat
    from vllm_ascend_mtp.tools.demo.checkpoint import write_checkpoint
    from vllm_ascend_mtp.tools.demo.families import convert
    from vllm_ascend_mtp.tools.demo.model import CONFIG

    if (base := arguments.base) is None:
        train = training.train_quickly if arguments.quick else training.train
        write_checkpoint(train(), directory)
    model = _read_base(base or directory, "deepseek-v3", CONFIG)
    convert(model, arguments.family)
    if arguments.chat:
        add_chat(model, arguments.chat)
    model.write(directory)


def _write_hybrid(arguments: argparse.Namespace, directory: Path) -> None:
    from vllm_ascend_mtp.tools.demo.hybrid.families import WITH_TOWER, text_tensors, write_family
    from vllm_ascend_mtp.tools.demo.hybrid.training import train

    if arguments.base is None:
        tensors = train().checkpoint_tensors()
    else:
        tensors = text_tensors(_read_base(arguments.base, HYBRIDS[0], WITH_TOWER))
    write_family(tensors, arguments.family, directory)


def _read_base(base: Path, family: str, config: dict[str, Any]) -> "Checkpoint":
    from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint

    try:
        model = Checkpoint.read(base)
    except (FileNotFoundError, ValueError, SafetensorError) as error:
        raise CommandError(f"--base {base} cannot be read as a demo model: {error}") from error
    if model.config != config:
        raise CommandError(f"--base {base} is not the demo model of the {family} family.")
    return model


@contextmanager
def _atomic_directory(directory: Path) -> Iterator[Path]:
    """Yields a staging folder, which is renamed to `directory` only if the block succeeds."""
    target = directory.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise CommandError(
            f"{directory} exists and is not an empty directory. Remove it or choose another path."
        )
    if target == Path.cwd() or target.is_mount():
        raise CommandError(
            f"{directory} is the working directory or a mount point, which cannot be replaced. "
            f"Choose a path inside it, such as {directory / 'demo'}."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    try:
        # mkdtemp's own directory is private, whatever the umask.
        staging = scratch / target.name
        staging.mkdir()
        yield staging
        staging.replace(target)
    finally:
        shutil.rmtree(scratch)
