"""A pool as the CPU allocator of ONNX Runtime."""

import ctypes
import functools
import threading

import onnxruntime

from ._library import NATIVE, library
from ._pool import Pool

__all__ = ["use"]

_changing = threading.Lock()
_latest: Pool | None = None


def use(pool: Pool, options: onnxruntime.SessionOptions) -> None:
    """Makes `pool` serve the tensors and packed weights of the sessions made with `options`.

    A request over the limit raises one of ONNX Runtime's exceptions, which says `bad_alloc`, and
    the session stays usable. The pool lives as long as the process.

    The runtime has one shared allocator, so a session gets the pool of the latest call before the
    session is made, and keeps it. To give two sessions a pool each, make each right after its call.

    This turns off the options' `enable_cpu_mem_arena` and `enable_mem_pattern`: a pattern merges a
    request's tensors into one block, which raises the peak and gains nothing on a pool.

    Raises:
        ValueError: The pool is not over host memory.
        Error: The runtime is older than 1.23.
    """
    if not isinstance(options, onnxruntime.SessionOptions):
        raise TypeError(f"expected onnxruntime.SessionOptions, not {type(options).__name__}")
    global _latest
    with _changing:
        # Each registration takes milliseconds, and keeps a little memory for good.
        if pool is not _latest:
            library.da_pool_register_onnxruntime(pool._handle, _api_base())
            _latest = pool
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False


@functools.cache
def _api_base() -> int | None:
    """The `OrtApiBase` of the runtime that is linked into the `onnxruntime` module."""
    path = str(NATIVE / "libonnxruntime_probe.so")
    probe = ctypes.CDLL(path)
    onnxruntime.SessionOptions().register_custom_ops_library(path)
    return ctypes.c_void_p.in_dll(probe, "api_base").value
