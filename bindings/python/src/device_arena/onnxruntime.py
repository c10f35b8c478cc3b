"""A pool as the CPU allocator of ONNX Runtime."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator

import onnxruntime

from ._library import NATIVE, OutOfMemoryError, library
from ._pool import Pool

__all__ = ["explain_refusals", "use"]

_changing = threading.Lock()
_latest: Pool | None = None


def use(pool: Pool, options: onnxruntime.SessionOptions) -> None:
    """Makes `pool` serve the tensors and packed weights of the sessions made with `options`.

    A request over the limit raises one of ONNX Runtime's exceptions, which says `bad_alloc`, and
    the session stays usable; see `explain_refusals`. The pool lives as long as the process.

    The runtime has one shared allocator, so a session gets the pool of the latest call before the
    session is made, and keeps it. To give two sessions a pool each, make each right after its call.

    This turns off the options' `enable_cpu_mem_arena` and `enable_mem_pattern`: a pattern merges a
    request's tensors into one block, which raises the peak and gains nothing on a pool.

    Raises:
        ValueError: The pool is not over host memory.
        Error: The runtime is older than 1.23, or a refusal would crash it.
    """
    if not isinstance(options, onnxruntime.SessionOptions):
        raise TypeError(f"expected onnxruntime.SessionOptions, not {type(options).__name__}")
    global _latest
    with _changing:
        # Each registration takes milliseconds, and keeps a little memory for good.
        if pool is not _latest:
            library.da_pool_register_onnxruntime(pool._handle, _api_base())
            pool._lend()
            _latest = pool
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False


@contextlib.contextmanager
def explain_refusals(pool: Pool) -> Iterator[None]:
    """Turns the runtime's `bad_alloc` into an `OutOfMemoryError` with the figures of `pool`.

    Put the `with` block around `session.run`, or around making a session. Any other exception
    passes as it is, and so does a `bad_alloc` if the pool has refused nothing.
    """
    failures, thread = pool.stats().failures, threading.get_ident()
    pool._last_refusals[thread] = None
    try:
        yield
    except Exception as cause:
        stats = pool.stats()
        if "bad_alloc" not in str(cause) or stats.failures == failures:
            raise
        # A refusal on one of the runtime's own threads leaves no message.
        figures = f"{pool!r} refused a request, with up to {stats.live_peak} bytes live"
        raise OutOfMemoryError(pool._last_refusals.get(thread) or figures) from cause
    finally:
        pool._last_refusals.pop(thread, None)


@functools.cache
def _api_base() -> int | None:
    """The `OrtApiBase` of the runtime that is linked into the `onnxruntime` module."""
    path = str(NATIVE / "libonnxruntime_probe.so")
    probe = ctypes.CDLL(path)
    onnxruntime.SessionOptions().register_custom_ops_library(path)
    return ctypes.c_void_p.in_dll(probe, "api_base").value
