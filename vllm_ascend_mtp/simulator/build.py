"""Compiles the device on first use, against the torch that is running, and caches it."""

import hashlib
import importlib.machinery
import importlib.util
import logging
import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

logger = logging.getLogger(__name__)

_MODULE = "simulated_npu"
_FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG")


def load_extension() -> ModuleType:
    sources = _source_directory()
    library = _cache_directory() / f"torch-{torch.__version__}-{_fingerprint(sources)}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        # The kernel releases this lock when its holder is killed.
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile(sources, library)
    loader = importlib.machinery.ExtensionFileLoader(_MODULE, str(library))
    spec = importlib.machinery.ModuleSpec(_MODULE, loader, origin=str(library))
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise RuntimeError(
            f"The simulator's cached device cannot be loaded ({error}). "
            f"Delete {library} to have it compiled again."
        ) from error
    loader.exec_module(module)
    return module


def _source_directory() -> Path:
    package = Path(__file__).resolve().parent
    shipped = package / "csrc"
    return shipped if shipped.is_dir() else package.parents[1] / "csrc"


def _cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-ascend-mtp"


def _fingerprint(sources: Path) -> str:
    build = (torch.version.git_version, sysconfig.get_config_var("SOABI"), _FLAGS)
    digest = hashlib.sha256(repr(build).encode())
    for path in sorted([*sources.glob("*.cpp"), *sources.glob("*.h")]):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(command[0]) is None:
        raise RuntimeError(
            f"The NPU simulator needs a C++20 compiler on first use, and '{command[0]}' was not "
            "found. Install one (on Debian, `apt-get install g++`) or name it in CXX."
        )
    return command


def _compile(sources: Path, library: Path) -> None:
    torch_directory = Path(torch.__file__).parent
    compiler = _compiler()
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise RuntimeError(
            f"The NPU simulator needs Python's headers on first use, and {headers} has none. "
            "Install them (on Debian, `apt-get install python3-dev`)."
        )
    logger.warning("Compiling the simulated NPU into %s. This takes up to a minute, once.", library)
    for killed_build in library.parent.glob(f"{library.stem}-*"):
        shutil.rmtree(killed_build, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{library.stem}-", dir=library.parent) as scratch:
        # One translation unit, because parsing torch's headers is most of the work.
        unit = Path(scratch, "device.cpp")
        unit.write_text("".join(f'#include "{path}"\n' for path in sorted(sources.glob("*.cpp"))))
        output = Path(scratch, library.name)
        command = [
            *compiler,
            *_FLAGS,
            f"-DTORCH_EXTENSION_NAME={_MODULE}",
            f"-isystem{torch_directory / 'include'}",
            f"-isystem{headers}",
            str(unit),
            f"-L{torch_directory / 'lib'}",
            "-lc10",
            "-ltorch_cpu",
            "-ltorch_python",
            f"-o{output}",
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            raise RuntimeError(f"Compiling the NPU simulator failed:\n{result.stderr[-6000:]}")
        # Only a finished library ever has the cached name.
        output.replace(library)
