"""Frees the tensors that only failed requests and reference cycles still have."""

import contextlib
import gc
import inspect
import traceback

refusals: set[type[BaseException]] = {MemoryError}
"""The exceptions in which the engines report a refusal."""

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def collect() -> None:
    """Does nothing in a program that has turned the collector off."""
    if gc.isenabled():
        _clear_failed_requests()
        gc.collect()


def _clear_failed_requests() -> None:
    """Drops the local variables of the calls that a refusal has ended.

    A `Future` keeps its exception, which keeps those. The traceback can still be printed.
    """
    kinds = (*refusals, *(kind for base in refusals for kind in base.__subclasses__()))
    # An instance refers to its class, unless that is built in. Listing all objects instead would
    # break `tuple(generator)` on other threads, which needs the only reference to its result.
    for error in [it for it in gc.get_referrers(*kinds) if issubclass(type(it), kinds)]:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # Clearing would close a suspended generator, and is refused for a running call.
            if not frame.f_code.co_flags & _RESUMABLE:
                with contextlib.suppress(RuntimeError):
                    frame.clear()
