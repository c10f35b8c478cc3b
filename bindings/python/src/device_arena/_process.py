"""The process's memory, as the kernel sees it."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

_MAPPING = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) (\S+) \S+ \S+ (\d+).*?^Rss: +(\d+).*?^Anonymous: +(\d+)"
    rb".*?^Swap: +(\d+)",
    re.MULTILINE | re.DOTALL,
)


@dataclasses.dataclass(frozen=True)
class Mapping:
    addresses: range
    is_shared_for_writing: bool
    is_unchanged_file: bool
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
            resident=int(resident) << 10,
            anonymous=int(anonymous) << 10,
        )
        for start, end, access, inode, resident, anonymous, swapped in found
    ]


def describe_outside(pools: Iterable[range]) -> str:
    """A line of a report, given the addresses of the pools."""
    pools, everything = set(pools), mappings()
    outside = [it for it in everything if not any(it.addresses.start in pool for pool in pools)]
    total, resident = (sum(it.resident for it in part) / 2**20 for part in (everything, outside))
    heap = sum(it.anonymous for it in outside) / 2**20
    return (
        f"{resident:.1f} MiB of the process's {total:.1f} MiB is outside the pools: "
        f"{heap:.1f} MiB of heap and stacks, and {resident - heap:.1f} MiB of mapped files\n"
    )
