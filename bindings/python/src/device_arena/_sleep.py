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
import random
import threading
import time
from collections.abc import Callable, Iterator
from ctypes import c_int, c_size_t, c_void_p
from typing import TYPE_CHECKING, Protocol

from . import _waiting
from ._handle import WokenHandle
from ._library import Error, OutOfMemoryError, PoolStats, VisitRange, library

if TYPE_CHECKING:
    from ._pool import Pool

_FIRST_PATIENCE = 1.0
"""The seconds for which a waiter first keeps a part of its room, on average."""
_chance = random.SystemRandom()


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

    def prepare(self, pool: "Pool") -> None:
        """The pool is about to sleep."""

    def guard(
        self, pool: "Pool", parts: list[c_void_p], is_discarding: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Makes the tensors in these pools refuse to be used, around their falling asleep."""

    def settle(self, pool: "Pool") -> None:
        """Follows what is asleep now, in the pool's family."""


engines: list[Engine] = []
bookkeeping = threading.RLock()
"""No pool begins to fall asleep between finding that it is awake and forgetting that it slept."""


@dataclasses.dataclass
class Nap:
    """What the pools share that wake together."""

    target: "Pool | None" = None
    private_pools: list[PrivatePool] = dataclasses.field(default_factory=list)


def is_asleep(pool: "Pool") -> bool:
    return _sleeps(pool._handle) or bool(_sleeping_private_pools(pool))


def awake_within(pool: "Pool") -> list["Pool"]:
    """Those of its descendants that neither sleep nor are falling asleep. Needs `bookkeeping`."""
    falling = tuple(pool._family.falling)
    return [it for it in pool._descendants() if not (it._path.startswith(falling) or is_asleep(it))]


def sleep(pool: "Pool", target: "Pool | None") -> Slept:
    with _settling(pool), _falling(pool):
        for engine in engines:
            engine.prepare(pool)
        private = _join_nap(pool, target)
        # The root's sleep covers them.
        handles = [it.handle for it in private] if pool._parent else []
        # Only a saved one can be brought back if the pool itself is refused.
        order = [*handles, pool._handle] if target else [pool._handle, *handles]
        with _guarding(pool, [it.handle for it in private] + [pool._handle], target):
            try:
                parts = [_put_to_sleep(it, target) for it in order]
            except BaseException:
                for handle in () if _sleeps(pool._handle) else handles:
                    # If this fails too, the pool counts as asleep, and `wake` finishes the work.
                    with contextlib.suppress(Error):
                        library.da_pool_wake(handle, 0)
                raise
    return Slept(sum(it.freed_bytes for it in parts), sum(it.saved_bytes for it in parts))


def awake_pages(*handles: c_void_p) -> list[range]:
    """The addresses of the pages that would sleep with these pools."""
    runs: list[range] = []
    visit = VisitRange(lambda _, start, size: runs.append(range(start, start + size)))
    for handle in handles:
        library.da_pool_list_awake_pages(handle, visit, None)
    return runs


def _join_nap(pool: "Pool", target: "Pool | None") -> list[PrivatePool]:
    """Gives the private pools that sleep with it. What has woken first joins its nap again."""
    private = _private_pools(pool)
    with bookkeeping:
        nap = pool._nap if pool._nap and is_asleep(pool) else Nap()
        nap.target = target or nap.target
        known = {it.handle.value for it in nap.private_pools}
        private = [it for it in private if it.handle.value in known or not _sleeps(it.handle)]
        nap.private_pools += [it for it in private if it.handle.value not in known]
        for it in pool._descendants():
            if not is_asleep(it):
                it._nap = nap
    return private


def wake(pool: "Pool", seconds: float, check: Callable[[], None] = lambda: None) -> None:
    """`check` is called now and then during a wait, and may raise to end it.

    A pool that has private pools takes its room in parts. Two such waiters could each keep what the
    other needs, so each gives its parts back now and then, and is more patient the next time.
    The moment is random, or both would give them back together, and take them again together.
    """
    deadline, patience = time.monotonic() + seconds, _FIRST_PATIENCE
    with _settling(pool):
        while is_asleep(pool):
            check()
            _forget_dropped(pool)
            owners = _sleeping_private_pools(pool)
            private = [it.handle for it in owners]
            kept = patience * _chance.uniform(0.25, 1.75) if private else math.inf
            until = min(deadline, time.monotonic() + kept)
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
        pool._lineage()[-1]._tidy(_sleeping_bytes(handle))

    begin = functools.partial(library.da_pool_begin_wake, handle)
    left = deadline - time.monotonic()
    if left <= 0 or not _waiting.block(begin, 0, 1000 * left, tidy, WokenHandle, check):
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
        woken = [it for it in private if not _sleeps(it)]
        if nap and woken and _sleeps(pool._handle):
            # Another pool's sleep or wake may have let go of their tensors meanwhile.
            with _falling(pool), _guarding(pool, woken, nap.target):
                for handle in woken:
                    # One that stays awake has lost nothing.
                    with contextlib.suppress(Error):
                        _put_to_sleep(handle, nap.target)
        raise


@contextlib.contextmanager
def _falling(pool: "Pool") -> Iterator[None]:
    falling = pool._family.falling
    with bookkeeping:
        falling.append(pool._path)
    try:
        yield
    finally:
        falling.remove(pool._path)


@contextlib.contextmanager
def _guarding(pool: "Pool", parts: list[c_void_p], target: "Pool | None") -> Iterator[None]:
    with contextlib.ExitStack() as guards:
        for engine in engines:
            guards.enter_context(engine.guard(pool, parts, is_discarding=target is None))
        yield


@contextlib.contextmanager
def _settling(pool: "Pool") -> Iterator[None]:
    try:
        yield
    finally:
        for engine in engines:
            engine.settle(pool)
        with bookkeeping:
            for it in awake_within(pool):
                if nap := it._nap:
                    it._nap = None
                    nap.private_pools = [
                        part
                        for part in nap.private_pools
                        if not part.path.startswith(it._path) or _sleeps(part.handle)
                    ]


def _forget_dropped(pool: "Pool") -> None:
    """A private pool needs no room again if its graphs and its tensors are gone."""
    with bookkeeping:
        used = {it.handle.value for it in _private_pools(pool._lineage()[-1])}
        for nap in filter(None, (it._nap for it in pool._descendants())):
            nap.private_pools = [
                it
                for it in nap.private_pools
                if it.handle.value in used or _stats(it.handle).live_blocks
            ]


def _private_pools(pool: "Pool") -> list[PrivatePool]:
    return [it for engine in engines for it in engine.private_pools(pool)]


def _sleeping_private_pools(pool: "Pool") -> list[PrivatePool]:
    """The root has none, since its own sleep and wake cover them."""
    private = nap.private_pools if (nap := pool._nap) and pool._parent else []
    return [it for it in private if it.path.startswith(pool._path) and _sleeps(it.handle)]


def _sleeps(handle: c_void_p) -> bool:
    answer = c_int()
    library.da_pool_is_asleep(handle, answer)
    return bool(answer)


def _sleeping_bytes(handle: c_void_p) -> int:
    return int(_stats(handle).sleeping_bytes)


def _stats(handle: c_void_p) -> PoolStats:
    stats = PoolStats()
    library.da_pool_get_stats(handle, stats)
    return stats
