"""Reads and writes a plane of a KV cache by a sequence's positions, so only where it has memory."""

import importlib
import operator
from typing import TYPE_CHECKING, Any, NoReturn

from ._dlpack import View

if TYPE_CHECKING:
    from ._kv_cache import KvCache, Sequence


class Plane:
    """One layer's keys, or its values. `KvCache.plane` makes one.

    `plane[sequence]` is a copy of the sequence's tokens, from its `start` on, and
    `plane[sequence, 5]` or `plane[sequence, 5:9]` a copy of some. Each can be assigned to, and a
    block that is shared or published is then copied first. The values are PyTorch's tensors if
    the `dtype` is PyTorch's or the cache is on a GPU, and otherwise NumPy's arrays.
    """

    def __init__(self, cache: "KvCache", number: int, dtype: object, raw: View) -> None:
        is_torch = str(dtype).startswith("torch.") or cache._pool.device.startswith("cuda")
        self._library = importlib.import_module("torch" if is_torch else "numpy")
        self._cache, self._number, self._raw = cache, number, raw

    def __getitem__(self, index: Any) -> Any:
        sequence, where = self._split(index)
        with sequence._held():
            positions = self._positions(sequence, where)
            parts = self._parts(sequence, positions, write=False)
            tokens = self._library.concatenate(parts) if parts else self._empty(0)
        return tokens if isinstance(where, slice) else tokens[0]

    def __setitem__(self, index: Any, values: Any) -> None:
        sequence, where = self._split(index)
        with sequence._held():
            positions = self._positions(sequence, where)
            # Values that do not fit are refused before any block is touched.
            tokens, at = self._empty(len(positions)), 0
            tokens[...] = values
            for part in self._parts(sequence, positions, write=True):
                part[...] = tokens[at : at + len(part)]
                at += len(part)

    def _split(self, index: Any) -> tuple["Sequence", Any]:
        is_pair = isinstance(index, tuple) and len(index) == 2
        sequence, where = index if is_pair else (index, slice(None))
        if not hasattr(sequence, "locate"):
            raise TypeError("index a plane by a sequence and its positions: plane[sequence, 5:9]")
        return sequence, where

    def _positions(self, sequence: "Sequence", where: Any) -> range:
        if sequence._cache is not self._cache:
            raise ValueError("the sequence is in another cache than the plane")
        everything = range(len(sequence))
        if not isinstance(where, slice):
            if not -len(everything) <= operator.index(where) < len(everything):
                raise IndexError(f"position {where} is not among {len(everything)} tokens")
            return range(everything[where], everything[where] + 1)
        if where.step not in (None, 1):
            raise ValueError("positions cannot have a step")
        return everything[sequence.start if where.start is None else where.start : where.stop]

    def _parts(self, sequence: "Sequence", positions: range, write: bool) -> list[Any]:
        """Views of these tokens, one for each block."""
        unit, parts, at = self._cache.block_tokens, [], positions.start
        while at < positions.stop:
            block, place = sequence.locate(at, write=write)
            count = min(unit - place, positions.stop - at)
            parts.append(
                self._library.from_dlpack(self._raw.rows(block, 1))[0, place : place + count]
            )
            at += count
        return parts

    def _empty(self, tokens: int) -> Any:
        like = self._library.from_dlpack(self._raw.rows(0, 0))
        return self._library.empty((tokens, *like.shape[2:]), dtype=like.dtype, device=like.device)

    def __dlpack__(self, **_: object) -> NoReturn:
        raise BufferError(
            "most of a plane has no memory: index it, as in plane[sequence], "
            "or give a kernel cache.raw_plane(...)"
        )

    __dlpack_device__ = __dlpack__

    def __repr__(self) -> str:
        return f"<plane {self._number} of a KvCache on {self._cache._pool.device}>"

    def __deepcopy__(self, _memo: object) -> "Plane":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plane cannot be pickled; plane[sequence] gives its tokens")

    def __copy__(self) -> "Plane":
        return self
