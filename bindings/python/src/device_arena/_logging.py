"""Gives the library's warnings to `logging`. log_queue.c is the other side."""

import atexit
import contextlib
import ctypes
import logging
import os
import threading

from ._library import NATIVE, Error, library

_logger = logging.getLogger("device_arena")
_DA_LOG_ERROR = 0
_in_handlers = threading.RLock()


def _log(level: int, text: bytes) -> None:
    with _in_handlers:
        _logger.log(logging.ERROR if level == _DA_LOG_ERROR else logging.WARNING, text.decode())


def _before_fork() -> None:
    """A child would find a stream locked for ever, if a handler were writing to it.

    The wait has an end, since the handler may be waiting for the thread that forks.
    """
    _in_handlers.acquire(timeout=5)


def _after_fork_in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # The wait ran out.
        _in_handlers.release()


def _after_fork_in_child() -> None:
    global _in_handlers
    _in_handlers = threading.RLock()


def start() -> None:
    # Most warnings are of refusals, which raise too, so none is printed unless the program asks.
    _logger.addHandler(logging.NullHandler())
    # Calls through a `CDLL` release the GIL, which the courier needs in order to finish.
    queue = ctypes.CDLL(str(NATIVE / "libdevice_arena_python.so"))
    deliver = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)(_log)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(deliver))
    # This runs before `logging` closes its handlers, and while a thread can still take the GIL.
    queue.stop_logging.restype = None
    atexit.register(queue.stop_logging)
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
    if queue.start_logging(deliver) != 0:
        raise Error(library.da_last_error().decode())
