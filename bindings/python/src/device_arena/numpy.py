"""A pool as NumPy's allocator."""

import ctypes
import functools
import importlib
import threading
from ctypes import c_char_p, c_int, c_void_p, py_object

import numpy

from . import _interpreter
from ._library import Error
from ._pool import Pool

__all__ = ["stop_using", "use"]

_changing = threading.Lock()
_in_use: Pool | None = None

_get_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_set_pointer = ctypes.PYFUNCTYPE(c_int, py_object, c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def use(pool: Pool) -> None:
    """Makes `pool` serve the data of every array from now on, on every thread.

    A request over the limit raises `MemoryError`, and the next one can succeed. The pool lives as
    long as the process. Arrays that were made earlier stay valid where they are, and a later call
    can switch to another pool.

    Raises:
        ValueError: The pool is not over host memory.
        Error: NumPy is older than 2.0.
    """
    if pool.device.startswith("cuda"):
        raise ValueError(f"NumPy needs a pool of host memory, not one on {pool.device}")
    global _in_use
    with _changing:
        # `PyDataMem_SetHandler` would reach only this thread, so the default handler is changed.
        default, use_pool = _default_handler(), _interpreter.glue.use_pool
        use_pool.argtypes, use_pool.restype = (c_void_p, c_void_p), c_void_p
        handler = use_pool(pool._lend(), _get_pointer(default, b"mem_handler"))
        if handler is None:
            raise MemoryError
        _set_pointer(default, handler)
        replaced, _in_use = _in_use, pool
    if replaced and replaced._family is not pool._family:
        replaced.trim()


def stop_using(pool: Pool) -> None:
    """Undoes `use(pool)`. Its arrays stay valid, and its pages go back as they become free."""
    global _in_use
    with _changing:
        if pool is not _in_use:
            raise ValueError(f"NumPy is not using {pool!r}")
        _interpreter.glue.stop_using()
        _in_use = None
    pool.trim()


@functools.cache
def _default_handler() -> object:
    """The capsule `PyDataMem_DefaultHandler`, which is entry 306 of NumPy's C interface."""
    if int(numpy.__version__.partition(".")[0]) < 2:
        raise Error(f"a pool needs NumPy 2.0 or later, not {numpy.__version__}")
    interface = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    entries = (ctypes.POINTER(py_object) * 307).from_address(_get_pointer(interface, None))
    return entries[306][0]
