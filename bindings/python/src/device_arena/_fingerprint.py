"""Tells whether a model still computes what it did. It has three parts:

    weights     a checksum of every tensor that the modules have
    settings    their classes and attributes, such as the configuration and the active adapter
    probe       a checksum of the keys and values of a fixed prompt

The probe notices code that has been replaced, and PyTorch's own settings. It stops once each class
of module has run, unless the model has foreign code: any that is not PyTorch's, transformers' or
PEFT's. The variables that such code refers to are among the settings.

A hook can depend on anything, and has to see every token. So a model with one has no fingerprint.
"""

import contextlib
import dataclasses
import enum
import functools
import logging
import re
import sys
import types
from typing import Any

import torch
import transformers

from . import _adopt, _cacheable, _checksum
from ._cacheable import Uncacheable

_LIBRARIES = {
    *sys.stdlib_module_names,
    *("device_arena", "huggingface_hub", "kernels", "peft", "torch", "transformers"),
    *("safetensors", "typing_extensions"),
}
_SCALARS = {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device}
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
# transformers leaves these on a model for good. They do nothing in a call that can be cached.
_IDLE_HOOKS = {"output_capturing_hook", "make_inputs_require_grads"}
_UNREAD = {
    *(vars(torch.nn.Module()).keys() - {"training", "_parameters", "_buffers"}),
    *("generate", "generation_config", "_compiled_call", "_compiled_call_impl"),
    *("_output_capturing_hooks_installed", "_require_grads_hook", "_require_grads_hooks"),
}
_DEEPEST = 8
_MOST_SETTINGS = 2_000_000


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    weights: list[int]
    settings: list[object]
    probe: list[int]
    is_foreign: bool

    def still_fits(self, model: Any) -> bool:
        """Looks for changes that were made in the middle of a call. It runs no probe."""
        try:
            walk = _Walk(model)
        except Uncacheable:
            return False
        return walk.found == self.settings and _checksum.of(walk.tensors) == self.weights


def take(model: Any) -> Fingerprint:
    """Raises `Uncacheable` if something keeps it from telling."""
    walk = _Walk(model)
    weights = _checksum.of(walk.tensors)
    probe = _probe(model, None if walk.is_foreign else walk.last_new_layer + 1)
    return Fingerprint(weights, walk.found, probe, walk.is_foreign)


class _Enough(BaseException):
    """Ends the probe, past any handler of errors."""


def _probe(model: Any, last_layer: int | None) -> list[int]:
    seen: list[torch.Tensor] = []

    def watch(keys: torch.Tensor, values: torch.Tensor, layer: int) -> None:
        seen.extend(it.clone(memory_format=torch.contiguous_format) for it in (keys, values))
        if layer == last_layer:
            raise _Enough

    with contextlib.suppress(_Enough):
        _cacheable.run_watched(model, (0, 3), watch)
    return _checksum.of([it for it in seen if it.numel()])


class _Walk:
    """Lists a model's settings and tensors."""

    def __init__(self, model: Any) -> None:
        self.found: list[object] = []
        self.tensors: list[torch.Tensor] = []
        self.is_foreign = False
        self.last_new_layer = 0
        """The last layer that has a class of module which no earlier one has."""
        self._device = model.device
        modules = dict(model.named_modules())
        self._seen: dict[int, tuple[int, object]] = {}
        self._searched: set[str] = set()
        for module in modules.values():
            self._is_new(module)
        self._check_hooks(torch.nn.modules.module, "_global")
        for name, module in modules.items():
            if id(type(module)) not in self._seen and (number := re.search(r"\.(\d+)", name)):
                self.last_new_layer = max(self.last_new_layer, int(number[1]))
            self._add_module(module, 0)
        self._add_patches(vars(torch.nn.functional), "torch.nn.functional")
        attention = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
        self._add(attention.get(model.config._attn_implementation), 0)
        masks = transformers.masking_utils
        self._add(masks.ALL_MASK_ATTENTION_FUNCTIONS.get(model.config._attn_implementation), 0)
        self._add_patches(vars(masks), masks.__name__)

    def _is_new(self, it: object) -> bool:
        """What comes up again is noted by its number."""
        if known := self._seen.get(id(it)):
            self.found.append(known[0])
            return False
        self._seen[id(it)] = (len(self._seen), it)
        return True

    def _check_hooks(self, owner: object, prefix: str = "") -> None:
        for table in _HOOK_TABLES:
            for hook in tuple(getattr(owner, prefix + table).values()):
                if getattr(hook, "__name__", None) not in _IDLE_HOOKS or _is_foreign(hook):
                    raise Uncacheable("the model has a forward hook")

    def _add_module(self, module: torch.nn.Module, depth: int) -> None:
        self._check_hooks(module)
        self._add(type(module), depth)
        for name, value in tuple(vars(module).items()):
            if name in _UNREAD:
                continue
            if type(value) in _SCALARS:
                if module.training and type(value) is float and value and _is_noise(module, name):
                    raise Uncacheable("the model is in training mode")
                self.found += (name, value)
            elif not _cacheable.is_own_method(module, name):
                if name in ("forward", "prepare_inputs_for_generation"):
                    raise Uncacheable(f"a module's {name} has been replaced")
                self.found.append(name)
                self._add(value, depth)
        for name, child in tuple(module._modules.items()):
            self.found.append(name)
            self._add(child, depth)

    def _add(self, it: Any, depth: int) -> None:
        kind = type(it)
        if kind in _SCALARS or isinstance(it, enum.Enum):
            self.found.append(it)
        elif depth > _DEEPEST:
            self.is_foreign = True
        elif isinstance(it, dict):
            self._add_all([part for item in tuple(it.items()) for part in item], depth)
        elif isinstance(it, list | tuple | set | frozenset):
            self._add_all(tuple(it), depth)
        elif not self._is_new(it):
            pass
        elif isinstance(it, torch.Tensor):
            self._add_tensor(it, depth)
        elif isinstance(it, torch.nn.Module):
            self._add_module(it, depth + 1)
        elif isinstance(it, type):
            self._add_class(it, depth)
        elif isinstance(it, types.FunctionType):
            self._add_function(it, depth)
        elif isinstance(it, types.MethodType):
            self._add_all((it.__func__, it.__self__), depth)
        elif isinstance(it, functools.partial):
            self._add_all((it.func, it.args, it.keywords), depth)
        elif isinstance(it, types.BuiltinFunctionType | types.ModuleType | logging.Logger):
            self.found.append(it)
        elif kind.__module__.startswith("device_arena."):
            self.found.append(kind)
        elif hasattr(it, "__array_interface__"):
            self.found += (it.shape, it.dtype, hash(it.tobytes()))
        elif hasattr(it, "__dict__") and not isinstance(it, torch.ScriptObject):
            self.found.append(kind)
            self._add(vars(it), depth)
        else:
            # Its contents cannot be read, so the whole probe has to stand in for them.
            self.found.append(kind)
            self.is_foreign = True

    def _add_all(self, parts: list[Any] | tuple[Any, ...], depth: int) -> None:
        if len(self.found) + len(parts) > _MOST_SETTINGS:
            raise Uncacheable("the model refers to too many objects to check")
        self.found.append(len(parts))
        for part in parts:
            self._add(part, depth + 1)

    def _add_class(self, kind: Any, depth: int) -> None:
        self.found.append(kind)
        is_module = issubclass(kind, torch.nn.Module)
        for base in kind.__mro__ if is_module else (kind,):
            if _is_foreign(base):
                members = tuple(vars(base).items())
                self._add({k: v for k, v in members if k == "__call__" or k[:2] != "__"}, depth)
            elif is_module:
                self._add_patches(vars(base), f"{base.__module__}.{base.__qualname__}")
                if "forward" in vars(base) and base.__module__ in sys.modules:
                    self._add_patches(vars(sys.modules[base.__module__]), base.__module__)
        if is_module:
            self._add(kind.forward, 0)

    def _add_patches(self, members: Any, owner: str) -> None:
        """What can be called in a library's class or module. Patches are looked into."""
        if owner not in self._searched:
            self._searched.add(owner)
            for name, it in tuple(members.items()):
                if not callable(it):
                    continue
                if _is_patch(it):
                    self._add_all((owner, name, it), 0)
                else:
                    self.found.append(it)

    def _add_function(self, function: types.FunctionType, depth: int) -> None:
        self.found.append(function.__code__)
        if not _is_foreign(function):
            # A library's decorator may be around foreign code.
            self._add(getattr(function, "__wrapped__", None), depth)
            return
        self.is_foreign = True
        names = _names(function.__code__)
        variables: list[Any] = [function.__defaults__, function.__kwdefaults__]
        variables += map(function.__globals__.get, names)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                variables.append(cell.cell_contents)
        for home in [it for it in variables if isinstance(it, types.ModuleType)]:
            if home.__name__.partition(".")[0] not in _LIBRARIES:
                variables += map(vars(home).get, names)
        self._add_all(variables, depth)

    def _add_tensor(self, tensor: torch.Tensor, depth: int) -> None:
        if hasattr(tensor, "__tensor_flatten__"):
            names, context = tensor.__tensor_flatten__()
            self._add_all((type(tensor), context, *(getattr(tensor, it) for it in names)), depth)
            return
        if not _adopt.is_strided(tensor) or (tensor.numel() and not _adopt.has_memory(tensor)):
            raise Uncacheable("the model has a tensor whose bytes cannot be read")
        if not tensor.is_cpu and tensor.device != self._device:
            raise Uncacheable("the model is spread over several devices")
        self.found += (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu)
        if tensor.numel():
            # This keeps the memory, should another thread assign to `tensor.data`.
            self.tensors.append(tensor.detach())


def _is_foreign(it: Any) -> bool:
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    home = it.__globals__.get("__name__") if hasattr(it, "__globals__") else it.__module__
    return str(home).partition(".")[0] not in _LIBRARIES


def _is_patch(it: Any) -> bool:
    """Whether a callable may have code or variables that are not a library's."""
    if isinstance(it, functools.partial | types.MethodType | torch.nn.Module):
        return True
    if _is_foreign(it if isinstance(it, types.FunctionType | type) else type(it)):
        return True
    inner = getattr(it, "__dict__", {}).get("__wrapped__")
    return callable(inner) and _is_patch(inner)


def _is_noise(module: torch.nn.Module, attribute: str) -> bool:
    return bool(re.search("drop|jitter", f"{type(module).__name__} {attribute}", re.IGNORECASE))


def _names(code: types.CodeType) -> list[str]:
    inner = (it for it in code.co_consts if isinstance(it, types.CodeType))
    return [*code.co_names, *(name for it in inner for name in _names(it))]
