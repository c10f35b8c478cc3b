"""The pool."""

import contextlib
import dataclasses
import math
import operator
import os
import threading
import weakref
from collections.abc import Iterator
from ctypes import c_size_t, c_void_p
from typing import NoReturn

from ._library import DeviceOptions, Error, PoolOptions, PoolStats, library, take_text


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


class Pool:
    """Memory for tensors, under a limit. Any number of threads may use it at once.

    >>> pool = Pool("cpu", limit="1GiB", trim_after=10)
    >>> pool.limit, pool.stats().held_bytes
    (1073741824, 0)

    A size is a number of bytes, or text such as "512MiB" or "1.5 GB".

    Args:
        device: "cpu", "cuda:N" or "pinned:N".
        limit: Bounds the held bytes. By default there is none.
        trim_after: Free pages go back to the system once they have been unused for this many
            seconds. By default they stay until `trim` is called.
        capacity: The addresses to claim; for "pinned:N", the memory to allocate at once.

    Raises:
        ValueError: An argument is malformed or out of range.
        Error: The device or its driver is missing.
    """

    def __init__(
        self,
        device: str = "cpu",
        limit: int | str | None = None,
        *,
        trim_after: float | None = None,
        capacity: int | str | None = None,
    ) -> None:
        options = PoolOptions(limit=_bound(limit, "limit"), trim_after_ms=_milliseconds(trim_after))
        # The library reads a name in any letter case, and the engines' modules go by this one.
        device = str(device).lower()
        # PyTorch aligns to 512 on a GPU, and cuBLAS chooses kernels by alignment.
        alignment = 512 if device.startswith("cuda") else 0
        layout = DeviceOptions(capacity=_bound(capacity, "capacity"), alignment=alignment)
        opened, self._handle = c_void_p(), c_void_p()
        library.da_device_open(_c_string(device), layout, opened)
        try:
            library.da_pool_create_with(opened, options, self._handle)
        finally:
            library.da_device_destroy(opened)
        self._device = device
        self._recording = threading.Lock()
        self._destroy = weakref.finalize(self, library.da_pool_destroy, self._handle)
        # Other threads may still be using the pool when the interpreter exits.
        self._destroy.atexit = False

    @property
    def device(self) -> str:
        """The name of the device, in lower case."""
        return self._device

    @property
    def limit(self) -> int | None:
        """The limit in bytes, if there is one."""
        limit = c_size_t()
        library.da_pool_get_limit(self._handle, limit)
        return limit.value or None

    def set_limit(self, limit: int | str | None) -> None:
        """Moves the limit, and returns free pages until the pool is within it. None lifts it.

        Raises:
            OutOfMemoryError: The blocks that are in use need more. The limit is then as it was.
        """
        library.da_pool_set_limit(self._handle, _bound(limit, "limit"))

    def available(self) -> int:
        """The size of a request that would succeed now, if the system has the memory."""
        size = c_size_t()
        library.da_pool_available(self._handle, size)
        return size.value

    def trim(self, keep: int | str = 0) -> None:
        """Returns free pages to the system, wherever they lie, until at most `keep` is held."""
        library.da_pool_trim(self._handle, _size(keep, "keep"))

    def stats(self) -> Stats:
        """The current figures."""
        stats = PoolStats()
        library.da_pool_get_stats(self._handle, stats)
        return Stats(**{it.name: getattr(stats, it.name) for it in dataclasses.fields(Stats)})

    def report(self) -> str:
        """What is in use, as text to print."""
        text = c_void_p()
        library.da_pool_report(self._handle, text)
        return take_text(text).decode()

    @contextlib.contextmanager
    def record(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Records the blocks that are served in a `with` block, on any thread.

        The trace is written when the block ends, by an exception too. It is the CSV that
        `device-arena replay` and `device-arena plan` read.

        Raises:
            Error: The pool is being recorded already.
            OSError: The file cannot be written. It is opened before the block runs.
        """
        if not self._recording.acquire(blocking=False):
            raise Error("the pool is being recorded already")
        try:
            with open(path, "wb") as file:
                library.da_pool_start_recording(self._handle)
                try:
                    yield
                finally:
                    text = c_void_p()
                    library.da_pool_finish_recording(self._handle, text)
                    file.write(take_text(text))
        finally:
            self._recording.release()

    def _lend(self) -> c_void_p:
        """The handle, for an engine that will use it for as long as the process lives."""
        self._destroy.detach()
        return self._handle

    def __repr__(self) -> str:
        return f"Pool({self.device!r}, limit={self.limit})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pool cannot be copied or pickled; make one in each process")


def _c_string(text: str) -> bytes:
    if "\0" in text:
        raise ValueError(f"{text!r} has a null character")
    return text.encode()


def _size(size: int | str, name: str) -> int:
    if isinstance(size, str):
        parsed = c_size_t()
        library.da_parse_size(_c_string(size), parsed)
        return parsed.value
    if not 0 <= operator.index(size) < 2**64:
        raise ValueError(f"{name} is {size}, which is not a number of bytes")
    return operator.index(size)


def _bound(size: int | str | None, name: str) -> int:
    """To the library, 0 stands for None."""
    if size is None:
        return 0
    if (bound := _size(size, name)) == 0:
        raise ValueError(f"{name} cannot be 0; pass None to have none")
    return bound


def _milliseconds(seconds: float | None) -> int:
    if seconds is None:
        return 0
    if not 0 < seconds < 2**53:
        raise ValueError(f"trim_after is {seconds}, which is not a positive number of seconds")
    return math.ceil(seconds * 1000)
