"""Keeps a module's tensors that no checkpoint has, such as rotary frequencies, through a discard.

`load_state_dict` would leave them as zeros, and the model would give wrong logits. A pool that is
already asleep can be discarded too, so a sleep that saves its pages also copies the small ones.
"""

import collections
import contextlib
import dataclasses
import gc
import weakref
from collections.abc import Iterator

import torch

from . import _adopt, _torch_shim, _torchscript
from ._library import Error

_CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque)
_RELAXED = 2
"""`cudaStreamCaptureModeRelaxed`."""
_SMALL = 16 << 20
"""The most bytes that one module's can have, and be copied by a sleep that saves them anyway."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Copy:
    tensor: weakref.ref[torch.Tensor]
    addresses: range
    contents: torch.Tensor | None
    """On Python's heap, and so in no pool. None if only the pool's own saved copy has them."""
    home: bytes
    """The path of the pool that it fell asleep with."""


class Buffers:
    """The copies for one kind of device. Its callers take turns."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._copies: set[_Copy] = set()

    def check_discard(self, path: bytes) -> None:
        """Raises if discarding this sleeping pool could lose the only copy of one."""
        homes = (it.home for it in self._copies if it.contents is None and it.tensor() is not None)
        if path.startswith(tuple(homes)):
            raise Error(
                "the pool's saved copy is the only one of a large tensor that no checkpoint has; "
                "wake the pool before you discard it"
            )

    def save(
        self, modules: list[torch.nn.Module], pages: list[range], home: bytes, is_discarding: bool
    ) -> None:
        """Copies those that are awake, and on these pages."""
        with torch._C.DisableTorchFunction():
            groups = [list(self._candidates(it, pages)) for it in modules]
            found = {id(it): it for group in groups for it in group}.values()
            copied = {
                id(it) for group in groups if is_discarding or _is_small(group) for it in group
            }
            for device in {it.device for it in found if it.is_cuda}:
                if _torch_shim.load("cuda").count_captures():
                    raise Error(f"{device}: a pool cannot sleep or wake during graph capture")
                torch.cuda.synchronize(device)
            self._copies |= {_copy_of(it, home, id(it) in copied) for it in found}

    def restore(self) -> None:
        """Writes back those that have woken."""
        with torch._C.DisableTorchFunction():
            for copy in tuple(self._copies):
                if _put_back(copy):
                    self._copies.discard(copy)

    def _candidates(self, module: torch.nn.Module, pages: list[range]) -> Iterator[torch.Tensor]:
        for tensor in _outside_checkpoints(module):
            # One that is asleep already raises.
            with contextlib.suppress(RuntimeError):
                if tensor.device.type == self._kind and _adopt.is_plain(tensor):
                    is_inside = any(tensor.data_ptr() in it for it in pages)
                    if is_inside and _adopt.owns_its_memory(tensor):
                        yield tensor


def _outside_checkpoints(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Its attributes and buffers, through lists, tuples, sets and dictionaries, less its state."""
    attributes = vars(module).copy()
    # A module may be half made, or have tables of TorchScript's.
    buffers = attributes.get("_buffers")
    buffers = buffers.copy() if isinstance(buffers, dict) else {}
    transient = attributes.get("_non_persistent_buffers_set", ())
    state = [it for name, it in buffers.items() if name not in transient]
    fresh = list(attributes.values())
    if issubclass(type(module), torch.jit.ScriptModule):
        with contextlib.suppress(Exception):
            state += _torchscript.state(module)
            fresh += _torchscript.values(module)
    seen = {id(it): it for it in state}
    while fresh:
        it = fresh.pop()
        kind = type(it)
        if not issubclass(kind, (torch.Tensor, *_CONTAINERS)) or id(it) in seen:
            continue
        seen[id(it)] = it
        if issubclass(kind, _CONTAINERS):
            # This runs no code of a subclass, and no other thread meanwhile.
            fresh += gc.get_referents(it)
        elif not issubclass(kind, torch.nn.Parameter):
            yield it


def _is_small(tensors: list[torch.Tensor]) -> bool:
    return sum(len(_adopt.span(it)) for it in tensors) <= _SMALL


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    storage, addresses = tensor.untyped_storage(), _adopt.span(tensor)
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(storage, addresses.start - storage.data_ptr(), (len(addresses),))


def _copy_of(tensor: torch.Tensor, home: bytes, has_contents: bool) -> _Copy:
    addresses, contents = _adopt.span(tensor), None
    if has_contents:
        contents = torch.frombuffer(bytearray(len(addresses)), dtype=torch.uint8)
        contents.copy_(_bytes_of(tensor))
    return _Copy(weakref.ref(tensor), addresses, contents, home)


def _put_back(copy: _Copy) -> bool:
    """False while the tensor is asleep. One that has been given other memory is left as it is."""
    if (tensor := copy.tensor()) is not None:
        try:
            addresses = _adopt.span(tensor)
        except RuntimeError:
            return False
        if copy.contents is not None and addresses == copy.addresses:
            return _upload(_bytes_of(tensor), copy.contents)
    return True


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
