"""Checksums of the bytes of tensors, computed on the device that has them."""

import ctypes
from ctypes import c_size_t, c_uint64, c_void_p

import torch

from . import _adopt
from ._library import NATIVE

# Calls through a `CDLL` release the GIL.
_native = ctypes.CDLL(str(NATIVE / "libdevice_arena_python.so"))
_BYTES_PER_THREAD = 4 << 20
# On a GPU, a chunk takes 16 bytes of scratch memory for each word.
_CHUNK_WORDS = 2 << 20


class _Span(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("size", c_size_t), ("sum", c_uint64))


def of(tensors: list[torch.Tensor]) -> list[int]:
    """Numbers that change with any bit of these tensors, which must be strided and not empty."""
    on_host = [it for it in tensors if it.is_cpu]
    return _on_host(on_host) + _with_operators([it for it in tensors if not it.is_cpu])


def _on_host(tensors: list[torch.Tensor]) -> list[int]:
    every = [_adopt.span(it) for it in tensors]
    # Tied weights are read once.
    parts = list(dict.fromkeys(every))
    spans = (_Span * len(parts))(*(_Span(it.start, len(it)) for it in parts))
    threads = min(torch.get_num_threads(), sum(map(len, parts)) // _BYTES_PER_THREAD)
    _native.checksum_spans(spans, c_size_t(len(spans)), threads)
    sums = {part: span.sum for part, span in zip(parts, spans, strict=True)}
    return [sums[it] for it in every]


def _with_operators(tensors: list[torch.Tensor]) -> list[int]:
    """Adds up each chunk's words, each times an odd number that goes by its place."""
    if not tensors:
        return []
    chunks = [chunk for it in tensors for chunk in _words(_bytes(it)).split(_CHUNK_WORDS)]
    factors = torch.arange(1, max(map(len, chunks)) + 1, device=chunks[0].device)
    for _ in range(2):
        factors *= 0x2545F4914F6CDD1D
        factors ^= factors >> 29
    factors |= 1
    sums = torch.tensor([0] * len(chunks), device=factors.device)
    for chunk, total in zip(chunks, sums, strict=True):
        torch.sum(chunk * factors[: len(chunk)], 0, out=total)
    return list(sums.tolist())


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    storage, span = tensor.untyped_storage(), _adopt.span(tensor)
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(storage, span.start - storage.data_ptr(), (len(span),))


def _words(data: torch.Tensor) -> torch.Tensor:
    return data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
