"""Copies keys and values between a `KvCache` and the layers of transformers' `DynamicCache`.

A layer has a tensor of (row, head, column, element) for its keys, and one for its values. A padded
row's first token is at the column `padding`. A windowed layer has only the last columns.

Blocks pass through a staging tensor, a few at a time. So the copies are few and large, and no
operator is ever given a plane, most of which has no memory.
"""

import contextlib
import dataclasses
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
        self.planes = [
            _Plane(number, name, tensor.shape[1], tensor.shape[3], tensor.dtype)
            for number, layer in samples.items()
            for name, tensor in (("keys", layer.keys), ("values", layer.values))
        ]
        sizes = [plane.token_bytes for plane in self.planes]
        # A row of a batch may use a hit only up to the middle of its last block.
        reach = window and window + block_tokens

        def tier(pool: Pool, lower: KvCache | None) -> KvCache:
            return KvCache(
                pool, len(sizes), sizes, block_tokens=block_tokens, window=reach, spill_to=lower
            )

        self.cache = tier(pool, tier(spill_to, None) if spill_to else None)
        self.block_bytes = sum(sizes) * block_tokens

    def restore(self, past: Any, rows: list[tuple[Sequence, int]], columns: int) -> None:
        """Fills the empty layers of `past` up to a column, from each row's sequence and padding."""
        first = max(columns - self.window + 1, 0) if self.window else 0
        tensors = []
        for plane in self.planes:
            shape = (len(rows), plane.heads, columns - first, plane.head_size)
            tensors.append(torch.empty(shape, dtype=plane.dtype, device=self.device))
        with self._in_order():
            for row, (sequence, padding) in enumerate(rows):
                if padding > first:
                    # Padding is masked, but a NaN would survive the mask.
                    for tensor in tensors:
                        tensor[row, :, : padding - first] = 0
                tokens = range(max(first - padding, 0), columns - padding)
                for part, blocks in self._parts(sequence, tokens):
                    staging = torch.empty_like(blocks[0].expand(len(blocks), -1))
                    for staged, block in zip(staging, blocks, strict=True):
                        staged.copy_(block)
                    skip, at = part.start % self.cache.block_tokens, part.start + padding - first
                    for tensor, staged in zip(tensors, self._split(staging), strict=True):
                        source = staged.flatten(1, 2)[:, skip : skip + len(part)]
                        tensor[row, :, at : at + len(part)] = source
        for plane, tensor in zip(self.planes, tensors, strict=True):
            layer = past.layers[plane.layer]
            if not layer.is_initialized:
                layer.lazy_initialization(tensor, tensor)
            setattr(layer, plane.name, tensor)
            if self.window:
                layer.cumulative_length = columns

    def save(self, past: Any, row: int, padding: int, sequence: Sequence, length: int) -> None:
        """Grows a row's sequence towards `length`, as far as there is room, and writes it."""
        tensors = [getattr(past.layers[plane.layer], plane.name) for plane in self.planes]
        first = past.layers[self.planes[0].layer].get_seq_length() - tensors[0].shape[2]
        unit, known = self.cache.block_tokens, len(sequence)
        start = max(known, -((padding - first) // unit) * unit)
        stop = min(length, known + sequence.room()) // unit * unit
        # Only a window can do without the tokens that the layers no longer have.
        if start >= stop or (start > known and not self.window):
            return
        sequence.grow(stop - known)
        if start > known:
            sequence.forget_before(start)
        with self._in_order():
            for part, blocks in self._parts(sequence, range(start, stop)):
                staging = torch.empty_like(blocks[0].expand(len(blocks), -1))
                at = part.start + padding - first
                for tensor, staged in zip(tensors, self._split(staging), strict=True):
                    staged.copy_(tensor[row, :, at : at + len(part)].unflatten(1, (-1, unit)))
                for staged, block in zip(staging, blocks, strict=True):
                    block.copy_(staged)

    def _parts(
        self, sequence: Sequence, tokens: range
    ) -> Iterator[tuple[range, list[torch.Tensor]]]:
        """Runs of these tokens that fit the staging tensor, each with the bytes of its blocks."""
        unit = self.cache.block_tokens
        step = max(_STAGING_BYTES // self.block_bytes, 1) * unit
        for start in range(tokens.start // unit * unit, tokens.stop if tokens else 0, step):
            part = range(max(start, tokens.start), min(start + step, tokens.stop))
            numbers = (
                sequence.locate(max(at, part.start))[0] for at in range(start, part.stop, unit)
            )
            yield part, [torch.from_dlpack(self.cache._block(number)) for number in numbers]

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
