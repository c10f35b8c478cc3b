"""Runs code once the program has imported a module, and imports none itself."""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, cast


def after_import(actions: dict[str, Callable[[Any], None]]) -> None:
    """Calls each action with the module of that name: now, or once that has been run."""
    sys.meta_path.insert(0, _AfterImport(actions))
    for name in [it for it in actions if it in sys.modules]:
        actions[name](sys.modules[name])


def after_from_pretrained(action: Callable[[Any], None]) -> None:
    """Calls `action` with each model that transformers loads from now on."""

    def wrap(modeling: Any) -> None:
        own = modeling.PreTrainedModel.from_pretrained.__func__

        @functools.wraps(own)
        def from_pretrained(*args: Any, **kwargs: Any) -> Any:
            loaded = own(*args, **kwargs)
            action(loaded[0] if isinstance(loaded, tuple) else loaded)
            return loaded

        modeling.PreTrainedModel.from_pretrained = classmethod(from_pretrained)

    after_import({"transformers.modeling_utils": wrap})


class _AfterImport:
    """A finder that calls a function once a module has been run."""

    def __init__(self, actions: dict[str, Callable[[Any], None]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader:
                    spec.loader = cast(Any, _Loader(spec.loader, self._actions[name]))
                return spec
        return None


class _Loader:
    def __init__(self, own: Any, action: Callable[[Any], None]) -> None:
        self._own, self._action = own, action

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._own
        self._own.exec_module(module)
        self._action(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)
