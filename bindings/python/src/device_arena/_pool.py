"""The pool."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from ctypes import c_size_t, c_void_p
from typing import TYPE_CHECKING, BinaryIO, NoReturn, TypeVar, cast

from . import _arguments, _blocks, _garbage, _interpreter, _process, _sleep, _waiting
from ._arguments import Size, Time
from ._handle import PoolHandle
from ._library import (
    ChildOptions,
    DeviceOptions,
    Error,
    OutOfMemoryError,
    PoolOptions,
    PoolStats,
    Write,
    library,
    read_size,
    take_text,
)


@dataclasses.dataclass(frozen=True)
class Stats:
    """A pool's figures at one moment. Peaks and counts run from when it was made."""

    live_bytes: int
    """The sum of the sizes of the blocks that are in use."""
    live_peak: int
    """The greatest `live_bytes`."""
    held_bytes: int
    """The bytes that are backed by memory: what the limit bounds."""
    held_peak: int
    """The greatest `held_bytes`."""
    high_water: int
    """The highest offset at which a block has ended."""
    live_blocks: int
    """The number of blocks that are in use."""
    allocations: int
    """The number of blocks served."""
    failures: int
    """The number of requests refused."""
    sleeping_bytes: int = 0
    """The pages that have given up their memory to sleep. Their blocks are still live."""


@dataclasses.dataclass
class _Family:
    """What a pool and its descendants share."""

    device: str
    addresses: range
    given: c_void_p = dataclasses.field(default_factory=c_void_p)
    """The list of those that engines have, as the allocators read it."""
    describe_weights: Callable[[list[range]], str] | None = None
    """Names the engine's weights that are outside these addresses."""
    falling: list[bytes] = dataclasses.field(default_factory=list)
    """The paths of the pools that are being put to sleep."""
    last_child: float = 0
    """When a child was last made."""
    next_tidy: float = 0
    has_refused: bool = False
    """Whether a request has failed, and so may have left garbage, since that was last collected."""


_Work = TypeVar("_Work")
_child_numbers = itertools.count()
_families: weakref.WeakValueDictionary[int, _Family] = weakref.WeakValueDictionary()


class Pool:
    """Memory for tensors, under a limit. Any number of threads may use it at once.

    >>> pool = Pool("cpu", limit="1GiB", trim_after="10s")
    >>> pool.limit, pool.stats().held_bytes
    (1073741824, 0)

    A size is a number of bytes, or text such as "512MiB" or "1.5 GB". A limit or a reservation can
    also be a share such as "80%", of the container's memory, or else the machine's, or the GPU's.
    A time is a number of seconds, a `timedelta`, or text such as "10s" or "250ms".

    Args:
        device: "cpu", "cuda:N" or "pinned:N". "file:FOLDER" is a temporary file, for other pools to
            sleep in.
        limit: Bounds the held bytes. By default there is none.
        trim_after: Free pages go back to the system once they have been unused for this long. By
            default they stay until `trim` is called.
        capacity: The addresses to claim; for "pinned:N", the memory to allocate at once.
        stack_frames: Labels each tensor and array with so many frames of the Python stack that
            made it. That takes a change of thread, and the GIL, for each.

    Raises:
        ValueError: An argument is malformed or out of range.
        Error: The device or its driver is missing.
    """

    def __init__(
        self,
        device: str = "cpu",
        limit: Size | None = None,
        *,
        trim_after: Time | None = None,
        capacity: Size | None = None,
        stack_frames: int = 0,
    ) -> None:
        idle = 0 if trim_after is None else _arguments.milliseconds(trim_after, "trim_after")
        if trim_after is not None and not 0 < idle < 2**64 - 1:
            raise ValueError(f"trim_after is {trim_after}, which is not a positive, finite time")
        _arguments.count(stack_frames, "stack_frames")
        # The library reads a name in any letter case, and the engines' modules go by this one.
        kind, colon, rest = str(device).partition(":")
        name = kind.lower() + colon + rest
        most = 0 if _is_share(limit) else _arguments.bound(limit, "limit")
        opened, handle = _open(name, capacity), PoolHandle()
        try:
            library.da_pool_create_with(opened, PoolOptions(limit=most, trim_after_ms=idle), handle)
        finally:
            library.da_device_destroy(opened)
        start, length = c_void_p(), c_size_t()
        if not name.startswith("file:"):
            library.da_pool_get_addresses(handle, start, length)
        first = start.value or 0
        family = _families[first] = _Family(name, range(first, first + length.value))
        self._own(handle, family, None, stack_frames)
        if _is_share(limit):
            self.set_limit(limit)

    def _own(self, handle: PoolHandle, family: _Family, parent: "Pool | None", frames: int) -> None:
        self._handle, self._family, self._parent = handle, family, parent
        self._stack_frames = frames
        self._path: bytes = b"%s%d/" % (parent._path, next(_child_numbers)) if parent else b"/"
        self._nap: _sleep.Nap | None = None
        self._hook: Callable[[OutOfMemoryError], object] | None = None
        self._last_refusals: dict[int, str | None] = {}
        self._is_given = False
        self._recording = threading.Lock()
        release = functools.partial(library.da_pool_release_reservation, handle)
        is_child = parent is not None
        # The collector may destroy the handle before it closes a generator that is in a block.
        self._blocks = _blocks.Blocks(lambda: is_child and handle and release())
        _interpreter.pools[handle.value] = self

    def child(self, limit: Size | None = None, *, reserve: Size = 0, wait: Time = 0) -> "Pool":
        """A pool that takes its pages from this one, with a limit and figures of its own.

        In a `with` block, the child serves the tensors and arrays that this thread or asyncio task
        would have got from its family. They stay valid after the block. An operator's own worker
        threads go on using the pool that `use` got. For other threads and generators, see `wrap`.

        Args:
            limit: Bounds the child's held bytes.
            reserve: Room that is the child's alone, until its `with` block ends or it is dropped.
            wait: How long this call waits for that room, in line with others and without the GIL.
                A coroutine uses `child_async` instead.

        Raises:
            OutOfMemoryError: The room could not be had in time.
        """
        options, handle = self._child_options(limit, reserve), PoolHandle()
        begin = functools.partial(library.da_pool_begin_child, self._handle, options)
        timeout = _arguments.milliseconds(wait, "wait")
        tidy = functools.partial(self._tidy, options.reserve)
        if timeout and (served := _waiting.block(begin, 0, timeout, tidy)):
            return self._adopt_child(served[0])
        # After a timeout, this says what is in the way.
        try:
            library.da_pool_create_child(self._handle, options, handle)
        except OutOfMemoryError:
            if self._is_busy() or not self._free_garbage(options.reserve):
                raise
            library.da_pool_create_child(self._handle, options, handle)
        return self._adopt_child(handle)

    async def child_async(self, limit: Size | None = None, *, reserve: Size = 0) -> "Pool":
        """As `child`, but waits in asyncio. A task that is cancelled leaves the line.

        Raises:
            OutOfMemoryError: The room could never be had.
        """
        options = self._child_options(limit, reserve)
        begin = functools.partial(library.da_pool_begin_child, self._handle, options)
        tidy = functools.partial(self._tidy, options.reserve)
        return self._adopt_child((await _waiting.suspend(begin, 0, tidy))[0])

    def _child_options(self, limit: Size | None, reserve: Size) -> ChildOptions:
        memory = self._device_memory(limit, reserve)
        return ChildOptions(
            limit=_arguments.bound(limit, "limit", memory),
            reserve=_arguments.size(reserve, "reserve", memory),
        )

    def _adopt_child(self, handle: PoolHandle) -> "Pool":
        child, self._family.last_child = object.__new__(type(self)), time.monotonic()
        child._own(handle, self._family, self, self._stack_frames)
        return child

    def _enter(self, *, progress: list[_interpreter.Scope]) -> "Pool":
        progress.append(self._make_scope())
        self._blocks.begin(progress[0], sys._getframe(1))
        return self

    def _abandon(self, *, progress: list[_interpreter.Scope]) -> None:
        self._blocks.end(progress[0] if progress else self._make_scope(), None)

    def _exit(
        self,
        _kind: object,
        failure: BaseException | None,
        _traceback: object,
        *,
        progress: list[_interpreter.Scope],
    ) -> None:
        self._family.has_refused |= isinstance(failure, tuple(_garbage.refusals))
        if not progress:
            progress.append(self._blocks.find(sys._getframe(1)))
        self._blocks.end(progress[0], failure)

    if TYPE_CHECKING:

        def __enter__(self) -> "Pool": ...
        def __exit__(self, *exception: object) -> None: ...

    else:
        __enter__ = _interpreter.finishing(_enter, _abandon)
        __exit__ = _interpreter.finishing(_exit, _exit)

    def wrap(self, work: _Work) -> _Work:
        """Gives a function, generator or coroutine that this pool serves, wherever it runs.

        It is like a `with` block around each call or step, and does not reach the caller. If the
        pool's own block ends first, its reservation lasts until the generators, and each function's
        first call and those that overlap it, have ended or been dropped.
        """
        return cast(_Work, _blocks.wrap(work, self._blocks, self._make_scope))

    def _make_scope(self) -> _interpreter.Scope:
        _interpreter.watch_refusals(self)
        return _interpreter.Scope(self, self._family.given)

    @contextlib.contextmanager
    def label(self, label: str) -> Iterator[None]:
        """Names the tensors and arrays that this thread or task makes in a `with` block.

        It covers the pool's whole family. Reports and recordings show the innermost label.
        """
        scope = _interpreter.Scope(self, self._family.given, _arguments.c_string(label, "label"))
        try:
            scope.begin()
            yield
        finally:
            scope.has_ended = True
            _blocks.end_scope(scope, sys.exc_info()[1])

    @property
    def device(self) -> str:
        """The name of the device, in lower case."""
        return self._family.device

    @property
    def limit(self) -> int | None:
        """The limit in bytes, if there is one."""
        return read_size(library.da_pool_get_limit, self._handle) or None

    def set_limit(self, limit: Size | None) -> None:
        """Moves the limit, and returns free pages until the pool is within it. None lifts it.

        Raises:
            OutOfMemoryError: The blocks that are in use need more. The limit is then as it was.
        """
        most = _arguments.bound(limit, "limit", self._device_memory(limit))
        library.da_pool_set_limit(self._handle, most)

    def _device_memory(self, *sizes: Size | None) -> int | None:
        """It is read from the system, so only if one of the sizes is a share of it."""
        if any(map(_is_share, sizes)):
            return read_size(library.da_pool_get_device_memory, self._handle)
        return None

    def available(self) -> int:
        """The size of a request that would succeed now, if the system has the memory."""
        return read_size(library.da_pool_available, self._handle)

    def trim(self, keep: Size = 0) -> None:
        """Returns free pages to the system, wherever they lie, until at most `keep` is held."""
        library.da_pool_trim(self._handle, _arguments.size(keep, "keep"))

    def sleep(self, to: "Pool") -> _sleep.Slept:
        """Saves what is in use to another pool, and gives all of this one's memory back.

        Its descendants, KV caches and graphs sleep with it, and every address stays as it is. It
        first waits for the work that is queued on the device. No other thread may be in the middle
        of using its tensors. Until it wakes, PyTorch raises a `RuntimeError` where one is used.

        Raises:
            OutOfMemoryError: `to` has no room. The pool is awake, and has lost nothing.
            Error: The device has no pages, a graph is being captured, or it has an mkldnn tensor.
        """
        if not isinstance(to, Pool):
            raise TypeError(f"to is {to!r}, which is not a Pool; sleep_discarding saves nothing")
        if self in to._lineage():
            raise ValueError("a pool cannot sleep in itself, or in one of its own")
        return _sleep.sleep(self, to)

    def sleep_discarding(self) -> _sleep.Slept:
        """As `sleep`, but tensors wake as zeros, and KV caches lose their prefixes.

        A module's non-persistent buffers, and the dense tensors that are its attributes, are kept
        in the process's heap. `load_state_dict` would not restore them.
        """
        return _sleep.sleep(self, None)

    def wake(self, *, wait: Time = 0) -> None:
        """Gives a sleeping pool its memory and its contents again. One that is awake stays so.

        Args:
            wait: How long this call waits for room, in line with others and without the GIL.
                A coroutine uses `wake_async` instead.

        Raises:
            OutOfMemoryError: The room could not be had in time. It is still asleep, and whole.
        """
        _sleep.wake(self, _arguments.milliseconds(wait, "wait") / 1000)

    async def wake_async(self) -> None:
        """As `wake`, but the loop goes on during the wait and the copies.

        A task that is cancelled leaves the line. If the copies have begun, they finish first.

        Raises:
            OutOfMemoryError: The room could never be had.
        """
        await _sleep.wake_async(self)

    @property
    def is_asleep(self) -> bool:
        """Whether it has fallen asleep, by itself or with an ancestor, and not woken since."""
        return _sleep.is_asleep(self)

    def on_out_of_memory(self, hook: Callable[[OutOfMemoryError], object] | None) -> None:
        """Sets the function that is called before a request fails. None removes it.

        It is called after garbage has been collected, on a helper thread, while the request waits
        in the middle of an operator; but never for an operator's worker threads. It sees a copy of
        the request's context variables. If it frees memory or moves the limit and returns True, the
        request is tried again. An exception in it is only printed.
        """
        if hook is not None and not callable(hook):
            raise TypeError(f"hook is {hook!r}, which is not a function")
        self._hook = hook
        _interpreter.watch_refusals(self)

    def _make_room(self, requested: int, message: str, thread: int) -> bool:
        if thread in self._last_refusals:
            self._last_refusals[thread] = message
        # To wait for room is ordinary, and no sign of garbage.
        is_reservation = any(f"cannot {it}" in message for it in ("reserve", "admit", "wake"))
        if (self._family.has_refused or not is_reservation) and self._free_garbage(requested):
            return True
        hook = self._hook
        if hook is not None:
            error = OutOfMemoryError(message)
            error.is_temporary = self._could_fit(requested)
            if hook(error):
                return True
        self._family.has_refused |= not is_reservation
        return False

    def _tidy(self, wanted: int) -> None:
        """Frees garbage for a waiter, after a refusal or if no request is left to make room."""
        family, start = self._family, time.monotonic()
        if start < family.next_tidy:
            return
        if family.has_refused or (start > family.last_child + 0.2 and not self._is_busy()):
            self._free_garbage(wanted)
        # This takes at most a tenth of the time.
        family.next_tidy = start + 10 * (time.monotonic() - start)

    def _is_busy(self) -> bool:
        """Whether a request is running in another pool of the family than this or an ancestor."""
        pools = {cast(Pool | None, it()) for it in _interpreter.pools.valuerefs()}
        others = pools.difference(self._lineage())
        return any(it and it._family is self._family and it._blocks.is_busy for it in others)

    def _could_fit(self, requested: int) -> bool:
        most = len(self._family.addresses)
        return all(requested <= (pool.limit or most) for pool in self._lineage())

    def _free_garbage(self, requested: int) -> bool:
        """Gives whether that may have made room."""
        lineage, addresses = self._lineage(), self._family.addresses
        if not self._could_fit(requested):
            return False
        self._family.has_refused = False
        live = {pool: pool.stats().live_bytes for pool in lineage}

        def has_freed() -> bool:
            is_less = any(pool.stats().live_bytes < before for pool, before in live.items())
            return is_less or self.available() >= requested

        _garbage.collect()
        if not has_freed():
            _garbage.free_failed_futures(requested - self.available(), addresses)
        return has_freed()

    def stats(self) -> Stats:
        """The current figures."""
        stats = PoolStats()
        library.da_pool_get_stats(self._handle, stats)
        return Stats(**{it.name: getattr(stats, it.name) for it in dataclasses.fields(Stats)})

    def reset_peaks(self) -> None:
        """Lowers `live_peak` and `held_peak` to the current figures."""
        library.da_pool_reset_peaks(self._handle)

    def report(self) -> str:
        """What is in use, as text to print: a line for each label, largest first.

        Once an engine has the pool, a last line says how much of the process is outside all pools,
        and names the weights that are.
        """
        text = c_void_p()
        library.da_pool_report(self._handle, text)
        report = take_text(text).decode()
        if self._family.given:
            families = (family() for family in _families.valuerefs())
            pools = [it.addresses for it in families if it]
            weights = self._family.describe_weights
            report += f"{_process.describe_outside(pools)}{weights(pools) if weights else ''}\n"
        return report

    @contextlib.contextmanager
    def record(self, path: str | os.PathLike[str], *, live: bool = False) -> Iterator[None]:
        """Records the blocks that are served in a `with` block, on any thread.

        The trace is written when the block ends, by an exception too. It is the CSV that
        `device-arena replay` and `device-arena plan` read. A recording takes 16 bytes for each
        block. It stops after 4,000,000.

        Args:
            live: Whether the trace starts with the blocks that are live already.

        Raises:
            Error: The pool is being recorded already. Or, when the block ends, the recording had
                stopped; the file then has its first 4,000,000 blocks.
            OSError: The file cannot be written. It is opened before the block runs.
        """
        if not self._recording.acquire(blocking=False):
            raise Error("the pool is being recorded already")
        try:
            with open(path, "wb") as file:
                if live:
                    library.da_pool_start_recording_with_live(self._handle)
                else:
                    library.da_pool_start_recording(self._handle)
                try:
                    yield
                finally:
                    self._write_recording(file)
        finally:
            self._recording.release()

    def _write_recording(self, file: BinaryIO) -> None:
        failures: list[BaseException] = []

        def write(_context: int, text: int, length: int) -> bool:
            try:
                file.write(ctypes.string_at(text, length))
            except BaseException as failure:
                failures.append(failure)
            return not failures

        try:
            library.da_pool_write_recording(self._handle, Write(write), None)
        except (Error, ValueError) as cause:
            raise (failures[0] if failures else Error(f"{file.name}: {cause}")) from None

    def _lend(self) -> c_void_p:
        """The handle, for an engine that will use it for as long as the process lives."""
        if not self._family.addresses:
            raise ValueError(f"{self!r} has no addresses: it is only for other pools to sleep in")
        if not self._is_given:
            self._is_given = True
            _interpreter.keep_for_good(self)
            _interpreter.note_given(self, self._family.given)
        for pool in self._lineage():
            _interpreter.watch_refusals(pool)
        return self._handle

    def _lineage(self) -> list["Pool"]:
        """This pool and its ancestors."""
        return [self, *self._parent._lineage()] if self._parent else [self]

    def _descendants(self) -> list["Pool"]:
        """This pool, and those within it that Python still has."""
        pools = [cast(Pool | None, it()) for it in _interpreter.pools.valuerefs()]
        relatives = [it for it in pools if it and it._family is self._family]
        return [it for it in relatives if it._path.startswith(self._path)]

    def _serving(self) -> "Pool":
        """The pool that serves this context, for an engine that has been given this one."""
        pools = [cast(Pool, it.pool) for it in _interpreter.open_scopes() if it.label is None]
        return next((it for it in pools if it._family is self._family), self)

    def __repr__(self) -> str:
        if self._parent:
            return f"{self._parent!r}.child(limit={self.limit})"
        return f"Pool({self.device!r}, limit={self.limit})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pool cannot be copied or pickled; make one in each process")


def _renew_locks() -> None:
    """A thread that held one is not in the forked child."""
    for pool in list(_interpreter.pools.values()):
        cast(Pool, pool)._blocks._lock = threading.RLock()
        cast(Pool, pool)._family.falling = []
    _sleep.bookkeeping = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)


def _is_share(size: Size | None) -> bool:
    return isinstance(size, str) and "%" in size


def _open(device: str, capacity: Size | None) -> c_void_p:
    # PyTorch aligns to 512 on a GPU, and cuBLAS chooses kernels by alignment.
    alignment = 512 if device.startswith("cuda") else 0
    layout = DeviceOptions(capacity=_arguments.bound(capacity, "capacity"), alignment=alignment)
    name, opened = _arguments.c_string(device, "device"), c_void_p()
    try:
        library.da_device_open(name, layout, opened)
    except ValueError as cause:
        # The library's own message also suggests devices that have no addresses.
        if "not a device" not in str(cause):
            raise
        advice = "; a size goes in limit=" if device[:1].isdigit() else ""
        raise ValueError(
            f"device is {device!r}, which is not a device: "
            f"use 'cpu', 'cuda:N' or 'pinned:N'{advice}"
        ) from None
    return opened
