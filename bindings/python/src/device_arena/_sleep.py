"""Sleep and wake. The library moves the memory, and this keeps the engines in step with it.

    sleep    engines guard their tensors --> private pools sleep --> the pool sleeps --> settle
    wake                                     private pools wake  --> the pool wakes  --> settle

PyTorch's private pools are children of the root, so that no request's limit bounds them. Those
that only one child has used sleep with it all the same.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from ctypes import c_int, c_size_t, c_void_p
from typing import TYPE_CHECKING, Protocol

from . import _waiting
from ._handle import WokenHandle
from ._library import Error, OutOfMemoryError, PoolStats, library

if TYPE_CHECKING:
    from ._pool import Pool

_FIRST_PATIENCE = 1.0
"""The seconds for which a waiter first keeps a part of its room."""


@dataclasses.dataclass(frozen=True)
class Slept:
    """What a call of `Pool.sleep` has done."""

    freed_bytes: int
    """By how much the held bytes fell."""
    saved_bytes: int
    """The bytes that were copied to the other pool."""


@dataclasses.dataclass(frozen=True)
class PrivatePool:
    handle: c_void_p
    path: bytes
    """That of the nearest pool within which it has always been used."""
    owner: object
    """Keeps the handle valid."""


class Engine(Protocol):
    """An engine whose tensors may be in a pool."""

    def private_pools(self, pool: "Pool") -> list[PrivatePool]:
        """Those that have been used only within the pool."""

    def guard(self, pool: "Pool") -> contextlib.AbstractContextManager[None]:
        """Makes the pool's tensors refuse to be used, around the call that puts it to sleep."""

    def settle(self, pool: "Pool") -> None:
        """Follows what is asleep now, in the pool's family."""


engines: list[Engine] = []


@dataclasses.dataclass(frozen=True)
class Nap:
    """What the pools share that one call has put to sleep."""

    target: "Pool | None"
    private_pools: list[PrivatePool]


def is_asleep(pool: "Pool") -> bool:
    return _sleeps(pool._handle) or bool(pool._parent and _sleeping_private_pools(pool))


def sleep(pool: "Pool", target: "Pool | None") -> Slept:
    private = [it for engine in engines for it in engine.private_pools(pool)]
    nap = Nap(target, [it for it in private if not _sleeps(it.handle)])
    # The root's sleep covers them.
    handles = [it.handle for it in nap.private_pools] if pool._parent else []
    with _settling(pool), contextlib.ExitStack() as guards:
        for engine in engines:
            guards.enter_context(engine.guard(pool))
        for it in pool._descendants():
            if not is_asleep(it):
                it._nap = nap
        try:
            parts = [_put_to_sleep(it, target) for it in (*handles, pool._handle)]
        except BaseException:
            for handle in () if _sleeps(pool._handle) else handles:
                # If this fails too, the pool counts as asleep, and `wake` finishes the work.
                with contextlib.suppress(Error):
                    library.da_pool_wake(handle, 0)
            raise
    return Slept(sum(it.freed_bytes for it in parts), sum(it.saved_bytes for it in parts))


def wake(pool: "Pool", seconds: float, check: Callable[[], None] = lambda: None) -> None:
    """`check` is called now and then during a wait, and may raise to end it.

    A pool that has private pools takes its room in parts. Two such waiters could each keep what the
    other needs, so each gives its parts back now and then, and is more patient the next time.
    """
    deadline, patience = time.monotonic() + seconds, _FIRST_PATIENCE
    with _settling(pool):
        while is_asleep(pool):
            # The root's wake covers them.
            private = _sleeping_private_pools(pool) if pool._parent else []
            until = min(deadline, time.monotonic() + patience) if private else deadline
            if private:
                _check_that_all_could_fit(pool, [*private, pool._handle])
            try:
                with _undone_on_failure(pool, private):
                    for handle in *private, pool._handle:
                        _wake(pool, handle, until, check)
            except OutOfMemoryError as refusal:
                if not refusal.is_temporary or until == deadline:
                    raise
                patience *= 2


async def wake_async(pool: "Pool") -> None:
    """The copies would stop the loop, so a thread waits and makes them.

    It is not the loop's executor's, which waiters could fill while a sleep is queued behind them.
    """
    outcome, is_cancelled = concurrent.futures.Future[None](), threading.Event()

    def check() -> None:
        if is_cancelled.is_set():
            raise concurrent.futures.CancelledError

    def work() -> None:
        try:
            wake(pool, math.inf, check)
            outcome.set_result(None)
        except BaseException as failure:
            outcome.set_exception(failure)

    if not pool._nap and not is_asleep(pool):
        return
    done = asyncio.wrap_future(outcome)
    try:
        threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
        await asyncio.shield(done)
    except asyncio.CancelledError:
        is_cancelled.set()
        await asyncio.gather(asyncio.shield(done), return_exceptions=True)
        raise
    finally:
        is_cancelled.set()


def _check_that_all_could_fit(pool: "Pool", handles: list[c_void_p]) -> None:
    needed, limit = sum(map(_sleeping_bytes, handles)), pool._lineage()[-1].limit
    if limit and needed > limit:
        raise OutOfMemoryError(
            f"{pool.device}: cannot wake a pool whose memory and graphs take "
            f"{needed / 2**20:.1f} MiB: the limit is {limit / 2**20:.1f} MiB"
        )


def _wake(pool: "Pool", handle: c_void_p, deadline: float, check: Callable[[], None]) -> None:
    def tidy() -> None:
        check()
        pool._lineage()[-1]._tidy(_sleeping_bytes(handle))

    begin = functools.partial(library.da_pool_begin_wake, handle)
    left = deadline - time.monotonic()
    if left <= 0 or not _waiting.block(begin, 0, 1000 * left, tidy, WokenHandle):
        # After a timeout, this says what is in the way.
        library.da_pool_wake(handle, 0)


def _put_to_sleep(handle: c_void_p, target: "Pool | None") -> Slept:
    freed, saved = c_size_t(), c_size_t()
    if target:
        library.da_pool_sleep(handle, target._handle, freed, saved)
    else:
        library.da_pool_sleep_discarding(handle, freed)
    return Slept(freed.value, saved.value)


@contextlib.contextmanager
def _undone_on_failure(pool: "Pool", private: list[c_void_p]) -> Iterator[None]:
    nap = pool._nap
    try:
        yield
    except BaseException:
        if nap and _sleeps(pool._handle):
            for handle in private:
                # One that stays awake has lost nothing.
                with contextlib.suppress(Error):
                    _put_to_sleep(handle, nap.target)
        raise


@contextlib.contextmanager
def _settling(pool: "Pool") -> Iterator[None]:
    try:
        yield
    finally:
        for engine in engines:
            engine.settle(pool)
        for it in pool._descendants():
            if (nap := it._nap) and not is_asleep(it):
                others = [part for part in nap.private_pools if not part.path.startswith(it._path)]
                it._nap, nap.private_pools[:] = None, others


def _sleeping_private_pools(pool: "Pool") -> list[c_void_p]:
    private = nap.private_pools if (nap := pool._nap) else []
    return [it.handle for it in private if it.path.startswith(pool._path) and _sleeps(it.handle)]


def _sleeps(handle: c_void_p) -> bool:
    answer = c_int()
    library.da_pool_is_asleep(handle, answer)
    return bool(answer)


def _sleeping_bytes(handle: c_void_p) -> int:
    stats = PoolStats()
    library.da_pool_get_stats(handle, stats)
    return int(stats.sleeping_bytes)
