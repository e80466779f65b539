"""The product's source that a cell runs on."""

import hashlib
import subprocess

from tests.harness.server import ROOT

_PRODUCT = {"vllm_ascend_mtp": "**/*.py", "csrc": "**/*.[ch]*"}


def source_digest(root=ROOT):
    digest = hashlib.sha256()
    for folder, pattern in _PRODUCT.items():
        for file in sorted((root / folder).glob(pattern)):
            digest.update(file.relative_to(root).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()[:12]


def commit(root=ROOT):
    """For the reader. It is the digest that decides whether a pass still stands."""

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True).stdout

    if not (root / ".git").exists():
        return "unknown"
    head = git("rev-parse", "--short", "HEAD").strip() or "unknown"
    return f"{head}-dirty" if git("status", "--porcelain", "--", *_PRODUCT) else head
