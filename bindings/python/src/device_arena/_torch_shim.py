"""Compiles the allocators in cpp/, once for each installation of PyTorch."""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from . import _interpreter
from ._library import NATIVE, Error, library

SOURCES = Path(__file__).with_name("cpp")
HOME = Path(torch.__file__).parent


@functools.cache
def load(kind: str) -> ctypes.CDLL:
    """The allocator for "cpu" or "cuda", ready to call the C library."""
    allocator = ctypes.CDLL(str(build(kind)))
    allocator.use_library(ctypes.c_void_p(library._handle))
    _interpreter.connect(allocator)
    return allocator


def build(kind: str = "cpu") -> Path:
    """The allocator's library. No compiler is needed if it is in the cache."""
    flags = [
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"),
        # sleep.h resets a flag for which PyTorch 2.11 has no method.
        "-fno-access-control",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        # A wheel has PyTorch's headers in its package, and conda has them in its prefix.
        *(f"-I{HOME / 'include'}", f"-I{Path(sys.base_prefix) / 'include'}"),
        *(f"-L{HOME / 'lib'}", "-lc10", "-ldl"),
        *(_cuda_flags() if kind == "cuda" else ()),
    ]
    files = [SOURCES / f"{kind}.cpp", *sorted(SOURCES.glob("*.h")), NATIVE / "device_arena.h"]
    texts = [file.read_bytes() for file in files]
    inputs = (flags, str(torch.__version__), torch.version.git_version, texts)
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "device-arena"
    built = cache.absolute() / f"torch-{kind}-{key}.so"
    if not built.exists():
        _compile(files[0], flags, built)
    return built


def _cuda_flags() -> list[str]:
    """PyTorch has loaded CUDA's runtime for the whole process, so only its headers are needed."""
    folders = [
        # The wheels for CUDA 13 and 12. Only Triton's has the headers under crt/.
        HOME.parent / "nvidia/cu13/include",
        HOME.parent / "nvidia/cuda_runtime/include",
        *Path(sys.base_prefix).glob("targets/*/include"),
        HOME.parent / "triton/backends/nvidia/include",
        Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "include",
    ]
    return [*(f"-isystem{folder}" for folder in folders), "-lc10_cuda"]


def _compile(source: Path, flags: list[str], built: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise Error(
            f"PyTorch's allocator has to be compiled once, and there is no C++ compiler "
            f"{compiler[0]!r}: install g++ or clang++, or name one in CXX"
        )
    try:
        built.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=built.parent)
    except OSError as cause:
        raise Error(f"cannot write to the cache: {cause}; name another in XDG_CACHE_HOME") from None
    # Several processes may compile at once, and none may load half a file.
    with scratch:
        draft = Path(scratch.name) / built.name
        command = [*compiler, str(source), f"-I{NATIVE}", *flags, "-o", str(draft)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise Error(
                f"cannot compile the allocator for PyTorch {torch.__version__}; it is known to fit "
                f"versions 2.11 to 2.16, as their wheels install them:\n"
                f"{shlex.join(command)}\n{result.stderr}"
            )
        draft.replace(built)
