"""Finds the weights that lie outside the pools, for a report."""

import weakref

import torch

from . import _adopt, _garbage

_MOST_MODELS = 5
_registered: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()


def _note(module: torch.nn.Module, *_: object) -> None:
    _registered[id(module)] = module


# After `gc.freeze()`, the collector no longer lists a module.
torch.nn.modules.module.register_module_module_registration_hook(_note)
torch.nn.modules.module.register_module_parameter_registration_hook(_note)


def describe_outside(device: torch.device, pools: list[range]) -> str:
    """A sentence that names them by model, or nothing."""
    models, seen = [], set[int]()
    for model in _models():
        outside = {}
        for name, it in (*model.named_parameters(), *model.named_buffers()):
            is_here = it.device == device and _adopt.is_strided(it) and _adopt.has_memory(it)
            if is_here and (start := _address(it)) and start not in seen:
                seen.add(start)
                if not any(start in pool for pool in pools):
                    outside[name] = it.nbytes
        if outside:
            more = f" and {len(outside) - 1} more" if len(outside) > 1 else ""
            largest = max(outside, key=outside.__getitem__)
            models.append((sum(outside.values()), f"{type(model).__name__} ({largest}{more})"))
    if not models:
        return ""
    models.sort(reverse=True)
    parts = [f"{size / 2**20:.1f} MiB of {name}" for size, name in models[:_MOST_MODELS]]
    if rest := models[_MOST_MODELS:]:
        parts.append(f"{sum(size for size, _ in rest) / 2**20:.1f} MiB of {len(rest)} more modules")
    return f" These weights are outside until `adopt` moves them in: {', '.join(parts)}."


def _address(tensor: torch.Tensor) -> int | None:
    """PyTorch gives none for a tensor that sleeps, which is in a pool."""
    try:
        return int(tensor.data_ptr())
    except RuntimeError:
        return None


def _models() -> list[torch.nn.Module]:
    """The modules that are part of no other."""
    found = [*_garbage.instances_of(torch.nn.Module), *(it() for it in _registered.valuerefs())]
    modules = {id(it): it for it in found if it is not None and "_modules" in vars(it)}
    parts = {id(part) for it in modules.values() for part in tuple(it._modules.values())}
    return [it for key, it in modules.items() if key not in parts]
