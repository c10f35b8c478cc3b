"""Answers the engines' allocators. cpp/interpreter.h is the other side.

    with pool.child(), with pool.label()      a request is about to be refused
                 |                                        |
       `_scopes`, a ContextVar                      before_refusal (C)
                 |                                        |
    current_route (C) --> _find_route            _make_room --> Pool._make_room

`current_route` remembers the answer until its thread switches to another context.
"""

import atexit
import contextvars
import ctypes
import dataclasses
import functools
import itertools
import sys
import threading
import traceback
import weakref
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Protocol

from ._library import NATIVE, Error, library


class Client(Protocol):
    """What this module needs of a pool."""

    _handle: c_void_p
    _stack_frames: int

    @property
    def _family(self) -> object: ...

    def _make_room(self, requested: int, message: str) -> bool: ...


@dataclasses.dataclass(frozen=True)
class _Scope:
    """A `with` block. It has a label, or else it makes its pool serve."""

    pool: Client
    label: bytes | None


pools: weakref.WeakValueDictionary[int | None, Client] = weakref.WeakValueDictionary()
"""By the address of their handles."""

_scopes = contextvars.ContextVar[tuple[_Scope, ...]]("device_arena", default=())


def enter(pool: Client, label: bytes | None = None) -> None:
    start_routing()
    _set_scopes((*_scopes.get(), _Scope(pool, label)))


def leave(pool: Client, label: bytes | None = None) -> None:
    """Generators can leave their blocks out of order, or in another context."""
    scopes = _scopes.get()
    if places := [at for at, it in enumerate(scopes) if it == _Scope(pool, label)]:
        _set_scopes(scopes[: places[-1]] + scopes[places[-1] + 1 :])


def _set_scopes(scopes: tuple[_Scope, ...]) -> None:
    before = _scopes.get()
    _scopes.set(scopes)
    # A switch of context outdates the remembered routes. `before` keeps them valid until then.
    contextvars.Context().run(int)
    del before


_this_thread = threading.local()


def _keep_if_left(scopes: tuple[_Scope, ...]) -> None:
    """The collector can close a generator, and so end its `with` blocks, during an allocation.

    The allocator still has their pool and label then, so those stay until the thread ends.
    """
    if scopes != _scopes.get():
        vars(_this_thread).setdefault("left", []).append(scopes)


class _Route(ctypes.Structure):
    _fields_ = (("pool", c_void_p), ("label", c_void_p), ("has_stack", c_bool))


def _find_route(given: int, route: "ctypes._Pointer[_Route]") -> None:
    pool, label, scopes = pools.get(given), None, _scopes.get()
    if pool is None:  # The allocator has made it, for a GPU that was given none.
        return
    for scope in scopes:
        if scope.pool._family is not pool._family:
            continue
        if scope.label is None:
            pool = scope.pool
        else:
            label = scope.label
    if pool._stack_frames:
        label = _with_stack(label, pool._stack_frames)
    route[0] = _Route(pool._handle, ctypes.cast(c_char_p(label), c_void_p), pool._stack_frames > 0)
    _keep_if_left(scopes)


_stacks: dict[bytes, bytes] = {}


def _with_stack(label: bytes | None, most: int) -> bytes:
    """The text lives for good, since the allocator reads it after this has returned."""
    frames = traceback.walk_stack(sys._getframe(1).f_back or sys._getframe(1))
    places = (
        f"{frame.f_code.co_filename.rpartition('site-packages/')[2]}:{line} {frame.f_code.co_name}"
        for frame, line in frames
        # Each call of a PyTorch module has two frames that say nothing.
        if not frame.f_code.co_name.endswith("_call_impl")
    )
    stack = " < ".join(itertools.islice(places, most)).encode(errors="replace")
    text = label + b" at " + stack if label else stack
    return _stacks.setdefault(text, text)


def _make_room(handle: int, requested: int, message: bytes) -> bool:
    pool, scopes = pools.get(handle), _scopes.get()
    try:
        return pool is not None and pool._make_room(requested, message.decode())
    except BaseException:
        # It cannot pass through the engine, and ctypes would give an arbitrary answer.
        traceback.print_exc()
        return False
    finally:
        _keep_if_left(scopes)


_FindRoute = CFUNCTYPE(None, c_void_p, POINTER(_Route))
_MakeRoom = CFUNCTYPE(c_int, c_void_p, c_size_t, c_char_p)


class _Interpreter(ctypes.Structure):
    _fields_ = (
        ("is_running", c_bool),
        ("has_routes", c_bool),
        ("context_offset", c_size_t),
        ("find_route", _FindRoute),
        ("make_room", _MakeRoom),
    )


_interpreter = _Interpreter(True, False, 0, _FindRoute(_find_route), _MakeRoom(_make_room))
# Tensors are still being made while the modules are torn down.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_interpreter))
atexit.register(setattr, _interpreter, "is_running", False)


def start_routing() -> None:
    if not _interpreter.has_routes:
        context = contextvars.Context()
        _interpreter.context_offset = context.run(_find_context_fields, context)
        _interpreter.has_routes = True


def _find_context_fields(context: contextvars.Context) -> int:
    """Where a `PyThreadState` has them. Each version of Python has another place."""
    state = ctypes.PYFUNCTYPE(c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
    thread = ctypes.PYFUNCTYPE(c_uint64, c_void_p)(("PyThreadState_GetID", ctypes.pythonapi))(state)
    for offset in range(0, 400, 8):
        fields = (c_uint64 * 3).from_address(state + offset)
        if (fields[0], fields[2]) == (id(context), thread):
            switches = fields[1]
            contextvars.Context().run(int)
            if fields[1] > switches:
                return offset
    raise Error(f"cannot follow the contexts of Python {sys.version}; 3.10 to 3.14 are known")


_connected: list[ctypes.CDLL] = []


def connect(allocator: ctypes.CDLL) -> None:
    """For each library that includes cpp/interpreter.h, before its first use."""
    allocator.use_interpreter(ctypes.byref(_interpreter))
    _connected.append(allocator)


@functools.cache
def glue() -> ctypes.PyDLL:
    """numpy_handler.c and dlpack.c."""
    loaded = ctypes.PyDLL(str(NATIVE / "libdevice_arena_python.so"))
    connect(loaded)
    return loaded


def watch_refusals(pool: Client) -> None:
    """Has `pool._make_room` called before a request of a Python thread fails."""
    hook = (_connected[0] if _connected else glue()).before_refusal
    library.da_pool_on_out_of_memory(pool._handle, hook, pool._handle)
