"""Keeps a module's tensors that no checkpoint has, such as rotary frequencies, through a discard.

`load_state_dict` would leave them as zeros, and the model would give wrong logits. A pool that is
already asleep can be discarded too, so a sleep that saves its pages also copies the small ones.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator

import torch

from . import _adopt, _torch_shim
from ._library import Error

_SMALL = 16 << 20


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
            found = {id(it): it for it in self._candidates(modules, pages)}.values()
            for device in {it.device for it in found if it.is_cuda}:
                if _torch_shim.load("cuda").count_captures():
                    raise Error(f"{device}: a pool cannot sleep or wake during graph capture")
                torch.cuda.synchronize(device)
            self._copies |= {_copy_of(it, home, is_discarding) for it in found}

    def restore(self) -> None:
        """Writes back those that have woken."""
        with torch._C.DisableTorchFunction():
            for copy in tuple(self._copies):
                if _put_back(copy):
                    self._copies.discard(copy)

    def _candidates(
        self, modules: list[torch.nn.Module], pages: list[range]
    ) -> Iterator[torch.Tensor]:
        for module in modules:
            for tensor in _outside_checkpoints(module):
                # One that is asleep already raises.
                with contextlib.suppress(RuntimeError):
                    if tensor.device.type == self._kind and _adopt.is_plain(tensor):
                        is_inside = any(tensor.data_ptr() in it for it in pages)
                        if is_inside and _adopt.owns_its_memory(tensor):
                            yield tensor


def _outside_checkpoints(module: torch.nn.Module) -> list[torch.Tensor]:
    """A module may be half made, or have tables of TorchScript's."""
    attributes = vars(module).copy()
    buffers = attributes.get("_buffers")
    names = tuple(attributes.get("_non_persistent_buffers_set", ()))
    found = [buffers.get(name) for name in names] if isinstance(buffers, dict) else []
    return [it for it in (*found, *attributes.values()) if issubclass(type(it), torch.Tensor)]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    storage, addresses = tensor.untyped_storage(), _adopt.span(tensor)
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(storage, addresses.start - storage.data_ptr(), (len(addresses),))


def _copy_of(tensor: torch.Tensor, home: bytes, is_discarding: bool) -> _Copy:
    addresses, contents = _adopt.span(tensor), None
    if is_discarding or len(addresses) <= _SMALL:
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
            _bytes_of(tensor).copy_(copy.contents)
    return True
