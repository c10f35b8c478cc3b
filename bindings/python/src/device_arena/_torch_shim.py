"""Compiles torch_shim.cpp, once for each installation of PyTorch."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from ._library import NATIVE, Error

SOURCE = Path(__file__).with_name("torch_shim.cpp")


def build() -> Path:
    """The shim's library. No compiler is needed if it is in the cache."""
    home = Path(torch.__file__).parent
    flags = [
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        # A wheel has PyTorch's headers in its package, and conda has them in its prefix.
        *(f"-I{home / 'include'}", f"-I{Path(sys.base_prefix) / 'include'}"),
        *(f"-L{home / 'lib'}", "-lc10"),
    ]
    inputs = (flags, str(torch.__version__), torch.version.git_version, SOURCE.read_bytes())
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "device-arena"
    library = cache.absolute() / f"torch-{key}.so"
    if not library.exists():
        _compile(flags, library)
    return library


def _compile(flags: list[str], library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise Error(
            f"PyTorch's allocator has to be compiled once, and there is no C++ compiler "
            f"{compiler[0]!r}: install g++ or clang++, or name one in CXX"
        )
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=library.parent)
    except OSError as cause:
        raise Error(f"cannot write to the cache: {cause}; name another in XDG_CACHE_HOME") from None
    # Several processes may compile at once, and none may load half a file.
    with scratch:
        draft = Path(scratch.name) / library.name
        command = [*compiler, str(SOURCE), f"-I{NATIVE}", *flags, "-o", str(draft)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise Error(
                f"cannot compile the allocator for PyTorch {torch.__version__}:\n"
                f"{shlex.join(command)}\n{result.stderr}"
            )
        draft.replace(library)
