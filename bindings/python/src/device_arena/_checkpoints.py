"""Finds the tensors that a module needs and `load_state_dict` does not write.

The modules come from the collector. One may be half made, have tables of TorchScript's, or be
changed by another thread meanwhile.
"""

import collections
import contextlib
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from . import _adopt, _inner

_CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque)
_FOLLOWED = (torch.Tensor, torch.nn.Module, *_inner.SCRIPTS, *_CONTAINERS)


class Checkpoints:
    """What those of all these modules have between them."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        tables = (_table(it, name) for it in modules for name in ("_parameters", "_modules"))
        self._registered = {id(it): it for table in tables for it in table.values()}

    def lacking(self, module: torch.nn.Module) -> Iterator[torch.Tensor]:
        """The strided tensors among its attributes and buffers, and within them, less its state."""
        attributes, is_script = vars(module).copy(), issubclass(type(module), _inner.SCRIPTS)
        transient = attributes.get("_non_persistent_buffers_set", ())
        state = [it for name, it in _table(module, "_buffers").items() if name not in transient]
        fresh = list(attributes.values())
        if is_script:
            with contextlib.suppress(Exception):
                state += _inner.state_of_script(module)
                fresh += _inner.of_script(module)
        seen = {id(it): it for it in state}
        while fresh:
            it = fresh.pop()
            if not issubclass(type(it), _FOLLOWED) or id(it) in seen or id(it) in self._registered:
                continue
            seen[id(it)] = it
            with contextlib.suppress(Exception):
                if not isinstance(it, torch.nn.Module):
                    fresh += _parts_of(it)
                # It is a submodule that is kept out of the checkpoint, unless it is an ancestor.
                elif not is_script and all(part is not module for part in it.modules()):
                    yield from filter(_is_own_data, (*it.parameters(), *it.buffers()))
                if isinstance(it, torch.Tensor) and _is_own_data(it):
                    yield it


def _table(module: torch.nn.Module, name: str) -> dict[str, Any]:
    table = vars(module).get(name)
    return table.copy() if isinstance(table, dict) else {}


def _parts_of(it: object) -> Iterable[object]:
    if isinstance(it, torch.Tensor):
        return tuple(vars(it).values()) if _inner.is_wrapper(it) else _inner.of_tensor(it)
    if isinstance(it, _CONTAINERS):
        # This runs no code of a subclass, and no other thread meanwhile.
        return gc.get_referents(it)
    return _inner.of_script(it)


def _is_own_data(tensor: torch.Tensor) -> bool:
    """One with a `grad_fn` is the result of a forward pass, and the next one makes it again."""
    return tensor.grad_fn is None and (tensor.is_quantized or _adopt.is_strided(tensor))
