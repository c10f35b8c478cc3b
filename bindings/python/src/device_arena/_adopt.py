"""Moves a module's tensors into memory from PyTorch's current allocator."""

import bisect
import ctypes
import mmap
from collections.abc import Iterable, Iterator

import torch

from . import _inner, _process, _torch_shim

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def plain_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """Its parameters, gradients, buffers and attributes, if they are simply strided memory."""
    attributes = (value for part in module.modules() for value in vars(part).values())
    gradients = (parameter.grad for parameter in module.parameters())
    found = (*module.parameters(), *gradients, *module.buffers(), *attributes)
    return list({id(it): it for it in found if is_plain(it)}.values())


def is_plain(it: object) -> bool:
    return isinstance(it, torch.Tensor) and is_strided(it) and it.grad_fn is None and has_memory(it)


def is_strided(tensor: torch.Tensor) -> bool:
    return (
        not _inner.is_wrapper(tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or torch.nn.parameter.is_lazy(tensor))
    )


def has_memory(tensor: torch.Tensor) -> bool:
    """Offloading resizes a weight's storage to nothing, and leaves its shape."""
    if tensor.is_meta or tensor.numel() == 0:
        return False
    end = tensor.storage_offset() * tensor.element_size() + _extent(tensor)
    return bool(end <= tensor.untyped_storage().nbytes())


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """False for a view of another's memory, such as an array's or a KV cache's."""
    ask, storage = _torch_shim.load(tensor.device.type).owns_its_memory, tensor.untyped_storage()
    ask.restype = ctypes.c_bool
    return bool(storage.resizable() or ask(ctypes.c_void_p(storage._cdata)))


def move(tensors: Iterable[torch.Tensor]) -> None:
    """Moves tensors of one device in place. Those that overlap get one new storage between them."""
    mappings = _process.mappings()
    starts = [mapping.addresses.start for mapping in mappings]
    for part, group in _overlapping(tensors):
        mapping = mappings[bisect.bisect(starts, part.start) - 1]
        on_host = group[0].device.type == "cpu"
        if on_host and mapping.is_shared_for_writing:
            continue
        # This keeps the old memory mapped while its pages are dropped.
        old = [tensor.untyped_storage() for tensor in group]
        _move_together(part, group)
        if on_host and mapping.is_unchanged_file:
            # The file stays mapped until its last tensor has moved. It can be read again.
            first = max(part.start - part.start % mmap.PAGESIZE, mapping.addresses.start)
            _libc.madvise(first, min(part.stop, mapping.addresses.stop) - first, mmap.MADV_DONTNEED)
        del old
        # glibc would keep what has been freed in the middle of its heap.
        _libc.malloc_trim(0)


def span(tensor: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    start = tensor.data_ptr()
    return range(start, start + _extent(tensor))


def _extent(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return int((1 + sum((size - 1) * stride for size, stride in axes)) * tensor.element_size())


def _overlapping(tensors: Iterable[torch.Tensor]) -> Iterator[tuple[range, list[torch.Tensor]]]:
    """By address and not by storage, since one storage can be a whole checkpoint."""
    whole, group = range(0), list[torch.Tensor]()
    for part, tensor in sorted(((span(it), it) for it in tensors), key=lambda it: it[0].start):
        if part.start >= whole.stop:
            if group:
                yield whole, group
            whole, group = part, []
        whole = range(whole.start, max(whole.stop, part.stop))
        group.append(tensor)
    if group:
        yield whole, group


def _move_together(whole: range, group: list[torch.Tensor]) -> None:
    # The widest element has to lie at a multiple of its size in the new storage.
    widest, device = max(group, key=torch.Tensor.element_size), group[0].device
    start = whole.start - (whole.start - widest.data_ptr()) % widest.element_size()
    new = torch.empty(whole.stop - start, dtype=torch.uint8, device=device)
    for part, tensor in {span(it): it for it in group}.items():
        storage = tensor.untyped_storage()
        old = new.new_empty(0).set_(storage, part.start - storage.data_ptr(), (len(part),))
        new[part.start - start : part.stop - start].copy_(old)
    for tensor in group:
        offset = (tensor.data_ptr() - start) // tensor.element_size()
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.set_(new.untyped_storage(), offset, tensor.shape, tensor.stride())
