"""The process's memory, as the kernel sees it."""

import ctypes
import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

_MAPPING = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) (\S+) \S+ \S+ (\d+) *(\[heap\])?.*?^Rss: +(\d+)"
    rb".*?^Anonymous: +(\d+).*?^Swap: +(\d+)",
    re.MULTILINE | re.DOTALL,
)
# glibc aligns the heaps of other threads than the first to this.
_ARENA_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Mapping:
    addresses: range
    is_shared_for_writing: bool
    is_unchanged_file: bool
    is_malloc_heap: bool
    resident: int
    anonymous: int
    """The part of `resident` that no file backs."""


def mappings() -> list[Mapping]:
    """In the order of their addresses."""
    found = _MAPPING.findall(Path("/proc/self/smaps").read_bytes())
    return [
        Mapping(
            range(int(start, 16), int(end, 16)),
            is_shared_for_writing=b"w" in access and b"s" in access,
            is_unchanged_file=inode != b"0" and anonymous == swapped == b"0",
            is_malloc_heap=bool(heap) or (inode == b"0" and int(start, 16) % _ARENA_BYTES == 0),
            resident=int(resident) << 10,
            anonymous=int(anonymous) << 10,
        )
        for start, end, access, inode, heap, resident, anonymous, swapped in found
    ]


def describe_outside(pools: Iterable[range]) -> str:
    """Sentences of a report, given the addresses of the pools."""
    pools, everything = set(pools), mappings()
    outside = [it for it in everything if not any(it.addresses.start in pool for pool in pools)]
    total, resident = (sum(it.resident for it in part) / 2**20 for part in (everything, outside))
    heap = sum(it.anonymous for it in outside) / 2**20
    text = (
        f"{resident:.1f} MiB of the process's {total:.1f} MiB is outside the pools: "
        f"{heap:.1f} MiB of heap and stacks, and {resident - heap:.1f} MiB of mapped files."
    )
    if (free := _free_in_malloc(outside) / 2**20) >= 1:
        text += f" About {free:.0f} MiB of that heap is free, and `malloc_trim(0)` can return it."
    return text


class _MallocFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("_before", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("free", ctypes.c_size_t),
        ("_top", ctypes.c_size_t),
    )


def _free_in_malloc(outside: list[Mapping]) -> int:
    """The resident bytes that `malloc` has and does not use. Its own figure has the others too."""
    read = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if read is None:
        return 0
    read.restype = _MallocFigures
    figures, resident = read(), sum(it.anonymous for it in outside if it.is_malloc_heap)
    return int(min(figures.free, resident - figures.in_use))
