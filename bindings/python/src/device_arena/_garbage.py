"""Frees the tensors that only failed requests and reference cycles still have."""

import contextlib
import ctypes
import functools
import gc
import inspect
import itertools
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator
from typing import Any

from . import _interpreter
from ._blocks import RESUMABLE

refusals: set[type[BaseException]] = {MemoryError}
"""The exceptions in which the engines report a refusal."""

_DEEPEST = 6
_witness: list[None] = []
"""`gc.freeze` moves this to the same ring as all else."""


def collect() -> None:
    """Does nothing in a program that has turned the collector off."""
    if gc.isenabled():
        gc.collect()


def free_failed_futures(wanted: int, addresses: range) -> None:
    """A `Future` keeps its exception, which keeps the variables of the calls that it ended.

    If refusals keep the wanted bytes in that way, the variables with the tensors become None.
    """
    if not gc.isenabled():
        return
    variables = [
        (frame, name, tensors)
        for frame in _refused_frames()
        for name, value in tuple(frame.f_locals.items())
        # A closure that is still in use may share a variable.
        if name not in frame.f_code.co_cellvars + frame.f_code.co_freevars
        and (tensors := _tensors_in(value, addresses))
    ]
    sizes = {start: size for *_, tensors in variables for start, size in tensors.items()}
    if sum(sizes.values()) >= wanted:
        for frame, name, _ in variables:
            _drop(frame, name)


def _drop(frame: types.FrameType, variable: str) -> None:
    if sys.version_info >= (3, 14):
        frame.clear()  # It would keep a value that has been overwritten.
    else:
        frame.f_locals[variable] = None
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def _refused_frames() -> Iterator[types.FrameType]:
    homes = (sys.modules.get(name) for name in ("asyncio", "concurrent.futures"))
    futures = instances_of(*(home.Future for home in homes if home))
    errors: list[Any] = [getattr(it, "_exception", None) for it in futures]
    running = _running_frames()
    for error in [it for it in errors if issubclass(type(it), tuple(refusals))]:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
            if is_function and id(frame) not in running and _has_ended(frame):
                yield frame


def _running_frames() -> set[int]:
    """Only their ids. The frames themselves would make a cycle with this one, and outlive it."""
    return {id(it) for top in sys._current_frames().values() for it, _ in traceback.walk_stack(top)}


def _has_ended(frame: types.FrameType) -> bool:
    """A coroutine that has caught the error is only suspended. From Python 3.11, it owns its
    frame's contents until it ends."""
    if not frame.f_code.co_flags & RESUMABLE:
        return True
    return sys.version_info >= (3, 11) and frame.f_code in gc.get_referents(frame)


def instances_of(*bases: type, frozen_too: bool = False) -> list[Any]:
    """Those that the collector knows. Some may come twice."""
    # One call fills, filters and empties the list, so no other thread runs while that has all
    # objects. It would break that thread's `tuple(generator)`, which needs the only reference to
    # its result. So no Python code may run meanwhile, as it would for a metaclass's hash or
    # `isinstance`, for `id` under an audit hook, and in a collection before Python 3.12.
    objects: list[Any] = []
    tests = [functools.partial(type.__subclasscheck__, base) for base in bases]
    steps = itertools.chain(
        filter(None, map(objects.extend, itertools.starmap(gc.get_objects, [()]))),
        *(itertools.compress(objects, map(test, map(type, objects))) for test in tests),
        filter(None, itertools.starmap(objects.clear, [()])),
    )
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return [*steps, *(_frozen(bases) if frozen_too else ())]
    finally:
        if was_enabled:
            gc.enable()


def _frozen(bases: tuple[type, ...]) -> list[Any]:
    kinds, fresh = set[type](), list(bases)
    while fresh:
        kinds.update(fresh)
        fresh = list(itertools.chain.from_iterable(map(type.__subclasses__, fresh)))
    found: list[Any] = []
    has_rings = sys.version_info < (3, 15) and not sysconfig.get_config_var("Py_GIL_DISABLED")
    if has_rings and gc.get_freeze_count():
        _interpreter.glue.find_in_ring(
            ctypes.py_object(_witness),
            ctypes.c_size_t(object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)),
            (ctypes.c_size_t * len(kinds))(*sorted(map(id, kinds))),
            ctypes.c_size_t(len(kinds)),
            ctypes.py_object(found),
        )
    return found


def _tensors_in(value: object, addresses: range) -> dict[int, int]:
    """The sizes of the tensors and arrays in a variable, by address. A model's do not count."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    shared = (type, types.ModuleType, types.FunctionType, types.FrameType, BaseException)
    sizes: dict[int, int] = {}
    level: list[Any] = [value]
    seen = {id(value)}
    for _ in range(_DEEPEST):
        inner = []
        for it in level:
            kind = type(it)
            if torch and issubclass(kind, torch.Tensor):
                with contextlib.suppress(RuntimeError):
                    if not issubclass(kind, torch.nn.Parameter):
                        sizes[it.untyped_storage().data_ptr()] = it.untyped_storage().nbytes()
            elif numpy and issubclass(kind, numpy.ndarray):
                whole = it.base if isinstance(it.base, numpy.ndarray) else it
                sizes[whole.ctypes.data] = whole.nbytes
            elif not issubclass(kind, shared) and not (torch and issubclass(kind, torch.nn.Module)):
                inner += gc.get_referents(it)
        level = [it for it in inner if id(it) not in seen]
        seen.update(map(id, level))
    return {start: size for start, size in sizes.items() if start in addresses}
