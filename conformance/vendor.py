"""Imports the real torch_npu on a machine without CANN, over stub libraries built on the spot.

Schemas, dispatch tables, shape functions and torchair's converters then work. No kernel does.
"""

import ctypes
import importlib
import importlib.util
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch
from packaging.version import Version

CHIP = "Ascend910B3"
_CANN = Version("9.1.0")  # As in the wheel's README.
_CHIP_NUMBER = 223  # SocVersion in the wheel's NpuVariables.h

_BINARIES = ("_C.*.so", "lib/libtorch_npu.so", "lib/libtensorpipe.so", "dynamo/torchair/core/*.so")
_EMPTY_LIBRARIES = (
    "acl_op_compiler",
    "acl_tdt_channel",
    "ascend_protobuf",
    "fmk_parser",
    "ge_runner",
    "graph",
    "hccl",
)
# CANN's C interfaces, its bounds-checked libc, and its three C++ namespaces.
_CANN_SYMBOL = re.compile(
    r"acl|Hccl|Hcom|rt[A-Z]|Msprof|Aml|GetGe|GeSess|[a-z]+_s$|_Z(T[ISV])?NK?(2ge|4gert|3tdt)"
)
# A CUDA build of torch has claimed the allocator settings that torch_npu claims, which aborts.
_RELEASE_ALLOCATOR_KEYS = """
#include <string>
#include <unordered_set>
namespace c10::CachingAllocator {
struct AcceleratorAllocatorConfig {
  static std::unordered_set<std::string>& getMutableKeys();
};
}
extern "C" void release() { c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys().clear(); }
"""  # noqa: E501


def load() -> None:
    """Needs TORCH_DEVICE_BACKEND_AUTOLOAD=0, or importing torch would already have tried."""
    with tempfile.TemporaryDirectory() as scratch:
        functions = "".join(f'extern "C" long {name}() {{ return 0; }}\n' for name in _wanted())
        _build_and_load(Path(scratch, "libascendcl.so"), functions)
        for name in _EMPTY_LIBRARIES:
            _build_and_load(Path(scratch, f"lib{name}.so"), "")
        if torch.version.cuda is not None:
            c10 = Path(torch.__file__).parent / "lib" / "libc10.so"
            _build_and_load(Path(scratch, "libkeys.so"), _RELEASE_ALLOCATOR_KEYS, c10).release()
    torch_npu = importlib.import_module("torch_npu")
    # Some shape functions and converters ask for the chip, which would start the runtime.
    torch_npu.npu._lazy_init = lambda: None
    torch_npu._C._npu_get_soc_version = lambda: _CHIP_NUMBER
    torch_npu._C._is_gte_cann_version = lambda version, module: Version(version) <= _CANN
    torch_npu.npu.get_device_name = lambda device_name=None: CHIP


def package_directory() -> Path:
    spec = importlib.util.find_spec("torch_npu")
    if spec is None or spec.origin is None:
        raise RuntimeError("torch-npu is not installed here. Run `make conformance`.")
    return Path(spec.origin).parent


def _wanted() -> list[str]:
    binaries = [path for pattern in _BINARIES for path in package_directory().glob(pattern)]
    command = ["nm", "--dynamic", "--undefined-only", "--format=just-symbols", *map(str, binaries)]
    symbols = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return sorted({name for name in symbols if _CANN_SYMBOL.match(name) and "@" not in name})


def _build_and_load(library: Path, source: str, *dependencies: Path) -> ctypes.CDLL:
    """The dynamic linker takes a loaded library's soname as satisfying later ones."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    options = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-o{library}"]
    inputs = ["-xc++", "-", "-xnone", *map(str, dependencies)]
    subprocess.run([*compiler, *options, *inputs], input=source, text=True, check=True)
    return ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)
