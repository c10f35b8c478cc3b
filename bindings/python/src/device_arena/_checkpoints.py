"""Finds the tensors that a module needs and `load_state_dict` does not write.

The modules come from the collector. One may be half made, have tables of TorchScript's, or be
changed by another thread meanwhile.
"""

import collections
import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from . import _adopt, _inner

_CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque)
_FOLLOWED = (torch.Tensor, torch.nn.Module, *_inner.SCRIPTS, *_CONTAINERS)
_TABLES = vars(torch.nn.Module()).keys() - {"_buffers"}
"""What every module has for its parameters, submodules and hooks."""


class Checkpoints:
    """Those of the models that these modules make up. A model is a module that has no parent."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self._parents = collections.defaultdict[int, list[torch.nn.Module]](list)
        for module in modules:
            for child in _table(module, "_modules").values():
                self._parents[id(child)].append(module)
        self._states: dict[int, dict[int, object]] = {}

    def lacking(self, module: torch.nn.Module) -> Iterator[torch.Tensor]:
        """The strided tensors that its attributes lead to, less the state of its models."""
        states = [self._state_of(it) for it in self._models_of(module)]
        attributes, seen = vars(module).copy(), dict[int, object]()
        fresh = [attributes[name] for name in attributes.keys() - _TABLES]
        if issubclass(type(module), torch.jit.ScriptModule):
            with contextlib.suppress(Exception):
                fresh += _inner.of_script(module)
        while fresh:
            it = fresh.pop()
            if not issubclass(type(it), _FOLLOWED) or id(it) in seen:
                continue
            seen[id(it)] = it
            if not any(id(it) in state for state in states):
                with contextlib.suppress(Exception):
                    fresh += _parts_of(it)
                    if isinstance(it, torch.Tensor) and _is_own_data(it):
                        yield it

    def _models_of(self, module: torch.nn.Module) -> list[torch.nn.Module]:
        above = _reach(module, lambda it: self._parents[id(it)])
        return [it for it in above if not self._parents[id(it)]] or [module]

    def _state_of(self, model: torch.nn.Module) -> dict[int, object]:
        """Its modules and the tensors of its checkpoint, by id."""
        if id(model) not in self._states:
            modules = _reach(model, lambda it: _table(it, "_modules").values())
            parts = (part for it in modules for part in (it, *_own_state(it)))
            self._states[id(model)] = {id(it): it for it in parts}
        return self._states[id(model)]


def _reach(
    start: torch.nn.Module, step: Callable[[torch.nn.Module], Iterable[torch.nn.Module | None]]
) -> Iterable[torch.nn.Module]:
    found, fresh = {id(start): start}, [start]
    while fresh:
        for it in step(fresh.pop()):
            if it is not None and id(it) not in found:
                found[id(it)] = it
                fresh.append(it)
    return found.values()


def _own_state(module: torch.nn.Module) -> list[torch.Tensor]:
    if issubclass(type(module), torch.jit.ScriptModule):
        with contextlib.suppress(Exception):
            return _inner.state_of_script(module)
    transient = vars(module).get("_non_persistent_buffers_set", ())
    buffers = [it for name, it in _table(module, "_buffers").items() if name not in transient]
    return [*_table(module, "_parameters").values(), *buffers]


def _table(module: torch.nn.Module, name: str) -> dict[str, Any]:
    table = vars(module).get(name)
    return table.copy() if isinstance(table, dict) else {}


def _parts_of(it: object) -> Iterable[object]:
    if isinstance(it, torch.Tensor):
        return tuple(vars(it).values()) if _inner.is_wrapper(it) else _inner.of_tensor(it)
    if isinstance(it, _CONTAINERS):
        # This runs no code of a subclass, and no other thread meanwhile.
        return gc.get_referents(it)
    if isinstance(it, torch.nn.Module):
        # It is a submodule that is kept out of the checkpoint.
        return [*it.parameters(), *it.buffers()]
    return _inner.of_script(it)


def _is_own_data(tensor: torch.Tensor) -> bool:
    """One with a `grad_fn` is the result of a forward pass, and the next one makes it again."""
    return tensor.grad_fn is None and (tensor.is_quantized or _adopt.is_strided(tensor))
