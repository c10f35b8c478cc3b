"""Waits for room, on a thread or in asyncio, with no polling. wake.c is the other side."""

import array
import asyncio
import contextlib
import ctypes
import itertools
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from ctypes import c_void_p

from ._handle import PoolHandle, SequenceHandle, WaitHandle, sequence_handles
from ._library import NATIVE, library

_WAKE = ctypes.cast(
    ctypes.CDLL(str(NATIVE / "libdevice_arena_python.so")).device_arena_wake, c_void_p
)
_PIPE_BYTES = 4096
"""A pipe holds at least this much."""
# Garbage frees its room only if someone collects it, so a waiter calls `tidy` now and then.
_FIRST_TIDY, _LONGEST_TIDY = 0.25, 4.0
_numbers = itertools.count()

Begin = Callable[[c_void_p, object, c_void_p], object]
"""A function of the library that gives a `da_wait`, with all but its last three arguments."""
Served = tuple[PoolHandle, list[SequenceHandle]]
"""The handles of a new pool and of its sequences."""


class _Address(ctypes.Structure):
    _fields_ = (("pipe", ctypes.c_int32), ("number", ctypes.c_uint32))


class _Wait:
    """A request's place in line."""

    def __init__(self, begin: Begin, sequences: int, gives: type[PoolHandle] = PoolHandle) -> None:
        self.address, self._sequences = _Address(-1, next(_numbers) % 2**32), sequences
        self._handle, self._gives = WaitHandle(), gives
        self._handle.address = self.address
        begin(_WAKE, ctypes.byref(self.address), self._handle)

    def poll(self) -> Served | None:
        pool, (places, sequences) = self._gives(), sequence_handles(self._sequences)
        library.da_wait_poll(self._handle, pool, places)
        return (pool, sequences) if pool else None

    def close(self) -> None:
        """Leaves the line. Nothing is written to the pipe afterwards."""
        self._handle.close()


class _Pipe:
    """Carries the numbers of the requests that can try again."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def read(self) -> bytes:
        try:
            return os.read(self.reader, _PIPE_BYTES)
        except BlockingIOError:
            return b""

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)


def block(
    begin: Begin,
    sequences: int,
    milliseconds: float,
    tidy: Callable[[], object],
    gives: type[PoolHandle] = PoolHandle,
    check: Callable[[], None] = lambda: None,
) -> Served | None:
    """Waits on this thread, where a signal's handler can interrupt it. None after the timeout.

    `check` is called before each further attempt, and may raise to end the wait.
    """
    deadline = time.monotonic() + milliseconds / 1000
    with contextlib.closing(_Wait(begin, sequences, gives)) as wait:
        if served := wait.poll():
            return served
        # The wait has to end before its pipe does.
        with contextlib.closing(_Pipe()) as pipe, contextlib.closing(wait):
            wait.address.pipe, poller = pipe.writer, select.poll()
            poller.register(pipe.reader, select.POLLIN)
            while not (served := wait.poll()) and (left := deadline - time.monotonic()) > 0:
                if not poller.poll(min(left, _FIRST_TIDY) * 1000):
                    tidy()
                pipe.read()
                check()
            return served


class _Listener:
    """One pipe for all the requests that wait in an event loop."""

    def __init__(self) -> None:
        self.pipe = _Pipe()
        self.events: dict[int, asyncio.Event] = {}
        self.waits: set[_Wait] = set()
        self.thread = threading.get_ident()

    def deliver(self) -> None:
        data = self.pipe.read()
        # A pipe that was full may have lost some numbers.
        for number in self.events if len(data) == _PIPE_BYTES else array.array("I", data):
            if event := self.events.get(number):
                event.set()


_listeners: dict[asyncio.AbstractEventLoop, _Listener] = {}


def _leave_lines() -> None:
    """No loop runs on in a forked child. The library itself forgets the waits of other threads."""
    for listener in list(_listeners.values()):
        if listener.thread == threading.get_ident():
            for wait in list(listener.waits):
                wait.close()


os.register_at_fork(after_in_child=_leave_lines)


@contextlib.contextmanager
def _listening(wait: _Wait) -> Iterator[asyncio.Event]:
    loop = asyncio.get_running_loop()
    if not (listener := _listeners.get(loop)):
        listener = _listeners[loop] = _Listener()
        loop.add_reader(listener.pipe.reader, listener.deliver)
    event = listener.events[wait.address.number] = asyncio.Event()
    wait.address.pipe = listener.pipe.writer
    listener.waits.add(wait)
    try:
        yield event
    finally:
        wait.close()
        listener.waits.remove(wait)
        del listener.events[wait.address.number]
        if not listener.events:
            del _listeners[loop]
            loop.remove_reader(listener.pipe.reader)
            listener.pipe.close()


@contextlib.contextmanager
def _tidying(tidy: Callable[[], object]) -> Iterator[None]:
    """Ever less often, since a loop can have thousands of waiters."""

    timer: asyncio.TimerHandle

    def ring(pause: float) -> None:
        nonlocal timer
        timer = loop.call_later(pause, ring, min(2 * pause, _LONGEST_TIDY))
        tidy()

    loop = asyncio.get_running_loop()
    timer = loop.call_later(_FIRST_TIDY, ring, _FIRST_TIDY)
    try:
        yield
    finally:
        timer.cancel()


async def suspend(begin: Begin, sequences: int, tidy: Callable[[], object]) -> Served:
    """Waits in the running event loop. A task that is cancelled leaves the line."""
    with contextlib.closing(_Wait(begin, sequences)) as wait:
        if served := wait.poll():
            return served
        with _listening(wait) as event, _tidying(tidy):
            while not (served := wait.poll()):
                await event.wait()
                event.clear()
            return served
