"""Keeps a module's tensors that no checkpoint has, such as rotary frequencies, through a discard.

`load_state_dict` would leave them as zeros, and the model would give wrong logits. A pool that is
already asleep can be discarded too, so a sleep that saves its pages also copies the small ones.
"""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch

from . import _adopt, _inner, _sleep, _torch_shim
from ._checkpoints import Checkpoints
from ._library import Error

_RELAXED = 2
"""`cudaStreamCaptureModeRelaxed`."""
_SMALL = 16 << 20
"""The most bytes that one module's can have, and be copied by a sleep that saves them anyway."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Copy:
    storage: weakref.ref[torch.UntypedStorage]
    addresses: range
    contents: torch.Tensor | None
    """On Python's heap, and so in no pool. None if only the pool's own saved copy has them."""
    home: bytes
    """The path of the pool that it is in."""
    sleeper: bytes
    """That of the pool that it fell asleep with."""


_beginning: set[int] = set()
"""The threads that are beginning a capture, which the allocator may not know of yet."""


def between_copies(own: Callable[..., None]) -> Callable[..., None]:
    """Has `capture_begin` wait for a sleep that has found no capture, and is copying buffers."""

    @functools.wraps(own)
    def capture_begin(*args: object, **kwargs: object) -> None:
        try:
            # The lock is not kept: the call allocates, and a hook may then put a pool to sleep.
            with _sleep.bookkeeping:
                _beginning.add(threading.get_ident())
            own(*args, **kwargs)
        finally:
            _beginning.discard(threading.get_ident())

    return capture_begin


class Buffers:
    """The copies for one kind of device. Its callers have `_sleep.bookkeeping`."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._copies: set[_Copy] = set()

    def check_discard(self, path: bytes, pages: list[range]) -> None:
        """Raises if a discard of this pool, with these pages awake, would lose an only copy."""
        for it in self._copies:
            is_saved_here = it.home.startswith(path) and path.startswith(it.sleeper)
            is_reached = is_saved_here or any(it.addresses.start in run for run in pages)
            if is_reached and it.contents is None and it.storage() is not None:
                raise Error(
                    "the pool's saved copy is the only one of a large tensor that no checkpoint "
                    "has; wake the pool before you discard it"
                )

    def save(
        self,
        modules: list[torch.nn.Module],
        path: bytes,
        homes: dict[bytes, list[range]],
        is_discarding: bool,
    ) -> None:
        """Copies those that are awake and on these pages, for the sleep of the pool at `path`."""
        with torch._C.DisableTorchFunction():
            checkpoints = Checkpoints(modules)
            found: dict[range, tuple[torch.Tensor, bytes]] = {}
            copied: set[range] = set()
            for module in modules:
                own = dict(self._within(checkpoints.lacking(module), homes))
                if issubclass(type(module), torch.jit.ScriptModule):
                    with contextlib.suppress(Exception):
                        if own or any(self._within(_inner.state_of_script(module), homes)):
                            _inner.forget_single_call(module)
                found |= own
                if is_discarding or sum(map(len, own)) <= _SMALL:
                    copied.update(own)
            for copy in self._copies:
                # It has woken, and has not been put back yet.
                if copy.storage() is not None:
                    found.pop(copy.addresses, None)
            for device in {tensor.device for tensor, _ in found.values() if tensor.is_cuda}:
                if _beginning or _torch_shim.load("cuda").count_captures():
                    raise Error(f"{device}: a pool cannot sleep or wake during graph capture")
                torch.cuda.synchronize(device)
            self._copies |= {_copy_of(*it, path, span in copied) for span, it in found.items()}

    def restore(self, family: bytes, falling: tuple[bytes, ...]) -> None:
        """Writes back those of a family that have woken, unless their pool is falling asleep again.
        That sleep may have found them asleep, and made no copies of its own."""
        with torch._C.DisableTorchFunction():
            for copy in tuple(self._copies):
                is_due = copy.home.startswith(family) and not copy.home.startswith(falling)
                if copy.storage() is None or (is_due and _put_back(copy)):
                    self._copies.discard(copy)

    def _within(
        self, tensors: Iterable[torch.Tensor], homes: dict[bytes, list[range]]
    ) -> Iterator[tuple[range, tuple[torch.Tensor, bytes]]]:
        for tensor in tensors:
            # One that is asleep already raises, as does one that has no storage.
            with contextlib.suppress(RuntimeError):
                if tensor.device.type == self._kind and _adopt.has_memory(tensor):
                    span = _adopt.span(tensor)
                    paths = (it for it in homes if any(span.start in run for run in homes[it]))
                    if (home := next(paths, None)) and _adopt.owns_its_memory(tensor):
                        yield span, (tensor, home)


def _bytes_of(storage: torch.UntypedStorage, addresses: range) -> torch.Tensor:
    view = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return view.set_(storage, addresses.start - storage.data_ptr(), (len(addresses),))


def _copy_of(tensor: torch.Tensor, home: bytes, sleeper: bytes, has_contents: bool) -> _Copy:
    storage, addresses, contents = tensor.untyped_storage(), _adopt.span(tensor), None
    if has_contents:
        contents = torch.frombuffer(bytearray(len(addresses)), dtype=torch.uint8)
        contents.copy_(_bytes_of(storage, addresses))
    return _Copy(weakref.ref(storage), addresses, contents, home, sleeper)


def _put_back(copy: _Copy) -> bool:
    """False while the storage is asleep. One that has been given other memory is left as it is."""
    if (storage := copy.storage()) is None:
        return True
    try:
        start = storage.data_ptr()
    except RuntimeError:
        return False
    is_in_place = start <= copy.addresses.start and copy.addresses.stop <= start + storage.nbytes()
    if copy.contents is None or not is_in_place:
        return True
    return _upload(_bytes_of(storage, copy.addresses), copy.contents)


def _upload(target: torch.Tensor, contents: torch.Tensor) -> bool:
    """Spares the captures of other threads. False during one of this thread's, which cannot have
    woken the tensor: the thread that has is about to come here too."""
    if not target.is_cuda:
        target.copy_(contents)
        return True
    exchange_mode = _torch_shim.load("cuda").exchange_capture_mode
    with torch.cuda.device(target.device):
        if torch.cuda.is_current_stream_capturing():
            return False
        mode = exchange_mode(_RELAXED)
        try:
            target.copy_(contents)
        finally:
            exchange_mode(mode)
    return True
