"""The trained demo models, made once and kept until their sources change."""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

from vllm_ascend_mtp import cli
from vllm_ascend_mtp.tools.commands.demo_model import HYBRIDS

REPOSITORY = Path(__file__).resolve().parents[1]
RECIPES = {
    "deepseek-v3": (
        *(f"tools/demo/{name}" for name in ("model", "initial_weights", "training")),
        *(f"reference/{name}" for name in ("language", "vocabulary")),
    ),
    "page-parser": (
        *(f"tools/demo/parser_{name}" for name in ("examples", "training")),
        *(f"reference/parser/{name}" for name in ("checkpoint", "model", "pages", "tokens")),
    ),
    "qwen3.5": (
        *(f"tools/demo/hybrid/{name}" for name in ("model", "channels", "training", "families")),
        *(f"tools/demo/hybrid/{name}_weights" for name in ("initial", "recurrent", "attention")),
        *(f"reference/hybrid/{name}" for name in ("language", "tokens", "drafter")),
        *(f"reference/{name}" for name in ("language", "vocabulary")),
    ),
}
_scratch = tempfile.TemporaryDirectory()


def trained(family):
    digest = hashlib.sha256()
    for name in RECIPES[family]:
        digest.update((REPOSITORY / "vllm_ascend_mtp" / f"{name}.py").read_bytes())
    directory = REPOSITORY / ".cache" / f"{family}-{digest.hexdigest()[:12]}"
    directory.parent.mkdir(exist_ok=True)
    with FileLock(directory.with_name(f"{family}.lock")):
        if not directory.exists():
            command = [sys.executable, "-m", "vllm_ascend_mtp.cli", "demo-model", directory]
            subprocess.run([*command, "--family", family], stdout=sys.__stderr__, check=True)
    return directory


def derived(family, quantized=None, cache_scales=False):
    """Another family's demo model, which takes seconds to compute."""
    directory = Path(_scratch.name, f"{family}-{quantized}{'-scaled' * cache_scales}")
    base = trained("qwen3.5" if family in HYBRIDS else "deepseek-v3")
    flags = ["--family", family, "--base", str(base)]
    flags += ["--quantize", quantized] if quantized else []
    flags += ["--cache-scales"] * cache_scales
    if not directory.exists():
        assert cli.main(["demo-model", str(directory), *flags]) == 0
    return directory


def deeper(base, folder):
    """A copy with a second layer of experts."""
    model = shutil.copytree(base, folder / "model")
    weights = load_file(model / "model.safetensors")
    weights = {name.replace("layers.2.", "layers.3."): value for name, value in weights.items()}
    for name in [name for name in weights if "layers.1." in name]:
        share = 0.25 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
        weights[name.replace("layers.1.", "layers.2.")] = share * weights[name]
    save_file(weights, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    return model


@pytest.fixture(scope="session")
def demo_model():
    return trained("deepseek-v3")


@pytest.fixture(scope="session")
def demo_parser():
    return trained("page-parser")


if __name__ == "__main__":
    print(trained(sys.argv[1]))
