"""The trained demo model, made once and kept until its sources change."""

import hashlib
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

REPOSITORY = Path(__file__).resolve().parents[1]
RECIPE = "demo_model", "initial_weights", "language", "training", "vocabulary"


def training_sources_hash():
    digest = hashlib.sha256()
    for name in RECIPE:
        digest.update((REPOSITORY / "vllm_ascend_mtp" / "reference" / f"{name}.py").read_bytes())
    return digest.hexdigest()[:12]


@pytest.fixture(scope="session")
def demo_model():
    cache = REPOSITORY / ".cache"
    cache.mkdir(exist_ok=True)
    directory = cache / f"demo-model-{training_sources_hash()}"
    with FileLock(cache / "demo-model.lock"):
        if not directory.exists():
            command = [sys.executable, "-m", "vllm_ascend_mtp.cli", "demo-model", directory]
            subprocess.run(command, check=True)
    return directory
