"""Copies keys and values between a `KvCache` and the layers of transformers' `DynamicCache`.

A layer has a tensor of (row, head, column, element) for its keys, and one for its values. A padded
row's first token is at the column `padding`. A windowed layer has only the last columns.

Blocks that follow one another in memory are copied as one tensor. Scattered ones pass through a
staging tensor, a few at a time. So the copies are few and large, and no operator is ever given a
plane, most of which has no memory.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ._kv_cache import KvCache, Sequence
from ._pool import Pool

_STAGING_BYTES = 8 << 20


@dataclasses.dataclass(frozen=True)
class _Plane:
    layer: int
    name: str
    """Either "keys" or "values"."""
    heads: int
    head_size: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.heads * self.head_size * int(self.dtype.itemsize)


def planes_of(samples: dict[int, Any]) -> list[_Plane]:
    return [
        _Plane(number, name, tensor.shape[1], tensor.shape[3], tensor.dtype)
        for number, layer in samples.items()
        for name, tensor in (("keys", layer.keys), ("values", layer.values))
    ]


def _split_like(staging: torch.Tensor, runs: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(staging.split([len(run) for run in runs]))


class Layers:
    """The layers that have one window, or none, and the cache that keeps their prefixes."""

    def __init__(
        self,
        samples: dict[int, Any],
        window: int | None,
        pool: Pool,
        spill_to: Pool | None,
        block_tokens: int,
    ) -> None:
        """`samples` has the layers by their numbers, after the model has run."""
        self.window, self.device = window, next(iter(samples.values())).keys.device
        self.planes = planes_of(samples)
        sizes = [plane.token_bytes for plane in self.planes]
        # A row of a batch may use a hit only up to the middle of its last block.
        reach = window and window + block_tokens

        def tier(pool: Pool, lower: KvCache | None) -> KvCache:
            return KvCache(
                pool,
                len(sizes),
                sizes,
                block_tokens=block_tokens,
                window=reach,
                spill_to=lower,
                save_prefixes=lower is None,
            )

        self.cache = tier(pool, tier(spill_to, None) if spill_to else None)
        self.block_bytes = sum(sizes) * block_tokens

    def restore(self, past: Any, rows: list[tuple[Sequence, int]], columns: int) -> None:
        """Fills the empty layers of `past` up to a column, from each row's sequence and padding."""
        first = max(columns - self.window + 1, 0) if self.window else 0
        unit, tensors = self.cache.block_tokens, []
        for plane in self.planes:
            # Whole blocks are copied, so there is a block's margin on either side.
            shape = (len(rows), plane.heads, columns - first + 2 * unit, plane.head_size)
            tensors.append(torch.empty(shape, dtype=plane.dtype, device=self.device))
        with self._in_order():
            for row, (sequence, padding) in enumerate(rows):
                if padding > first:
                    # Padding is masked, but a NaN would survive the mask.
                    for tensor in tensors:
                        tensor[row, :, : unit + padding - first] = 0
                tokens = range(max(first - padding, 0), columns - padding)
                for part, runs in self._parts(sequence, tokens):
                    blocks = runs[0] if len(runs) == 1 else self._staging(part)
                    if len(runs) > 1:
                        for staged, run in zip(_split_like(blocks, runs), runs, strict=True):
                            staged.copy_(run)
                    at = unit + part.start + padding - first
                    for tensor, source in zip(tensors, self._split(blocks), strict=True):
                        tensor[row, :, at : at + len(part)].unflatten(1, (-1, unit)).copy_(source)
        for plane, tensor in zip(self.planes, tensors, strict=True):
            layer = past.layers[plane.layer]
            if not layer.is_initialized:
                layer.lazy_initialization(tensor, tensor)
            setattr(layer, plane.name, tensor[:, :, unit:-unit])
            if self.window:
                layer.cumulative_length = columns

    def save(self, past: Any, row: int, padding: int, sequence: Sequence, length: int) -> None:
        """Grows a row's sequence towards `length`, as far as there is room, and writes it."""
        tensors = [getattr(past.layers[plane.layer], plane.name) for plane in self.planes]
        first = past.layers[self.planes[0].layer].get_seq_length() - tensors[0].shape[2]
        unit, known = self.cache.block_tokens, len(sequence)
        start = max(known, -((padding - first) // unit) * unit)
        stop = min(length, start + sequence.room()) // unit * unit
        # Only a window can do without the tokens that the layers no longer have.
        if start >= stop or (start > known and not self.window):
            return
        sequence.skip(start - known)
        sequence.grow(stop - start)
        with self._in_order():
            for part, runs in self._parts(sequence, range(start, stop)):
                blocks = runs[0] if len(runs) == 1 else self._staging(part)
                at = part.start + padding - first
                for tensor, target in zip(tensors, self._split(blocks), strict=True):
                    target.copy_(tensor[row, :, at : at + len(part)].unflatten(1, (-1, unit)))
                if len(runs) > 1:
                    for staged, run in zip(_split_like(blocks, runs), runs, strict=True):
                        run.copy_(staged)

    def _parts(
        self, sequence: Sequence, tokens: range
    ) -> Iterator[tuple[range, list[torch.Tensor]]]:
        """The whole blocks that have these tokens, in parts. A part comes as its tokens and its
        runs of neighbouring blocks: one run of any length, or as many as can be staged."""
        unit = self.cache.block_tokens
        start = tokens.start // unit * unit
        runs: list[range] = []
        for at in range(start, tokens.stop if tokens else 0, unit):
            number = sequence.locate(max(at, tokens.start))[0]
            if runs and runs[-1].stop == number:
                runs[-1] = range(runs[-1].start, number + 1)
            else:
                runs.append(range(number, number + 1))
        while runs:
            totals = itertools.accumulate(map(len, runs))
            count = max(sum(it * self.block_bytes <= _STAGING_BYTES for it in totals), 1)
            taken, runs = runs[:count], runs[count:]
            part = range(start, start + unit * sum(map(len, taken)))
            yield part, [torch.from_dlpack(self.cache._blocks(run)) for run in taken]
            start = part.stop

    def _staging(self, part: range) -> torch.Tensor:
        shape = (len(part) // self.cache.block_tokens, self.block_bytes)
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def _split(self, staging: torch.Tensor) -> Iterator[torch.Tensor]:
        """Each plane of these blocks, as (head, block, place in the block, element)."""
        unit = self.cache.block_tokens
        pieces = staging.split([plane.token_bytes * unit for plane in self.planes], dim=1)
        for plane, piece in zip(self.planes, pieces, strict=True):
            shape = (unit, plane.heads, plane.head_size)
            yield piece.view(plane.dtype).unflatten(1, shape).permute(2, 0, 1, 3)

    @contextlib.contextmanager
    def _in_order(self) -> Iterator[None]:
        """The cache works on the default stream, and knows nothing of this thread's."""
        if self.device.type != "cuda":
            yield
            return
        own, default = (
            torch.cuda.current_stream(self.device),
            torch.cuda.default_stream(self.device),
        )
        own.wait_stream(default)
        try:
            yield
        finally:
            default.wait_stream(own)
