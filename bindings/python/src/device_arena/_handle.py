"""Handles that own what the library puts into them."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_void_p

from ._library import library


class Handle(c_void_p):
    """It is made empty, before the call that fills it, so Ctrl-C never finds an object unowned."""

    _destroy: Callable[[c_void_p], object]

    def close(self) -> None:
        if self:
            taken, self.value = c_void_p(self.value), None
            self._destroy(taken)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # Other threads may still be using the object when the interpreter exits.
        if not is_exiting():
            self.close()


class PoolHandle(Handle):
    _destroy = library.da_pool_destroy


class WokenHandle(PoolHandle):
    """A wait for a wake gives the handle that it was begun with, which has its owner already."""

    def close(self) -> None:
        pass


class SequenceHandle(Handle):
    _destroy = library.da_sequence_destroy


class WaitHandle(Handle):
    _destroy = library.da_wait_destroy
    address: object
    """What the library passes to the wake function, for as long as the wait lasts."""


def sequence_handles(count: int) -> tuple["ctypes.Array[c_void_p]", list[SequenceHandle]]:
    """An array for the library to fill, and a handle on each of its places."""
    places, size = (c_void_p * count)(), ctypes.sizeof(c_void_p)
    return places, [SequenceHandle.from_buffer(places, at * size) for at in range(count)]
