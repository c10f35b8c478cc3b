"""Answers the engines' allocators. interpreter.c is the other side.

with pool.child(), with pool.label()      a request is about to be refused
             |                                        |
   `_innermost`, a ContextVar                 before_refusal (C)
             |                                        |  on a helper thread
current_route (C), without the GIL       _make_room --> Pool._make_room
"""

import atexit
import contextvars
import ctypes
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Protocol

from ._library import NATIVE, Error, library

glue = ctypes.PyDLL(str(NATIVE / "libdevice_arena_python.so"))
"""The C files of the package."""


class Client(Protocol):
    """What this module needs of a pool."""

    _stack_frames: int
    _path: bytes

    @property
    def _handle(self) -> c_void_p: ...

    def _make_room(self, requested: int, message: str, thread: int) -> bool: ...


pools: weakref.WeakValueDictionary[int | None, Client] = weakref.WeakValueDictionary()
"""By the address of their handles."""


def keep_for_good(it: object) -> None:
    """Tensors are still being made while the modules are torn down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(it))


def finishing(work: Callable[..., object], finish: Callable[..., object]) -> object:
    """A method that calls `work`, and then `finish` if that raises, as Ctrl-C can make it at any
    point. Both get the method's arguments, and the same new list as `progress`."""
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("make_finishing_method", glue))
    return make((work, finish))


class _Given(ctypes.Structure):
    _fields_ = (("pool", c_void_p), ("stack_frames", c_size_t), ("earlier", c_void_p))


def note_given(pool: Client, family: c_void_p) -> None:
    """Adds a pool to its family's list of those that engines have."""
    lists = [family, _interpreter.with_stacks] if pool._stack_frames else [family]
    for first in lists:
        given = _Given(pool._handle, pool._stack_frames, first.value)
        keep_for_good(given)
        first.value = ctypes.addressof(given)


class Scope(ctypes.Structure):
    """A `with` block, or a call under `wrap`. It has a label, or else it makes its pool serve.

    Other contexts can have copies of it, so it ends by `has_ended`.
    """

    _fields_ = (
        ("_family", POINTER(c_void_p)),
        ("_handle", c_void_p),
        ("label", c_char_p),
        ("_path", c_char_p),
        ("has_ended", c_bool),
        ("_outer", c_void_p),
    )

    def __init__(
        self, pool: Client, family: c_void_p, label: bytes | None = None, path: bytes = b""
    ) -> None:
        _start_routing()
        self.pool = pool
        self.outer: Scope | None = next(iter(open_scopes()), None)
        outer = None if self.outer is None else ctypes.addressof(self.outer)
        super().__init__(
            ctypes.pointer(family), pool._handle, label, path or pool._path, False, outer
        )
        self._token: contextvars.Token[_Link | None] | None = None

    def begin(self) -> None:
        """Makes it apply in the current context, which has to be the one that made it."""
        self._token = _innermost.set(_link(self))

    def end(self) -> bool:
        """Gives whether this is the context in which it began. It can be called at any point."""
        self.has_ended, token, self._token = True, self._token, None
        # Generators can leave their blocks out of order.
        innermost = next(iter(open_scopes()), None)
        try:
            if token:
                _innermost.reset(token)
        except ValueError:
            return False
        _innermost.set(None if innermost is None else _link(innermost))
        return True


class _Link(bytes):
    """The address of a scope. `current_route` finds it among a context's values by its type."""

    scope: Scope


def _link(scope: Scope) -> _Link:
    link = _Link(c_void_p(ctypes.addressof(scope)))
    link.scope = scope
    return link


_innermost = contextvars.ContextVar[_Link | None]("device_arena", default=None)


def open_scopes() -> list[Scope]:
    """Those of this context that have not ended, from the innermost."""
    link = _innermost.get()
    scopes, scope = [], link.scope if link else None
    while scope is not None:
        if not scope.has_ended:
            scopes.append(scope)
        scope = scope.outer
    return scopes


class _Question(ctypes.Structure):
    _fields_ = (
        ("thread", ctypes.c_ulong),
        ("context", c_void_p),
        ("pool", c_void_p),
        ("size", c_size_t),
        ("text", c_char_p),
    )


_stacks: dict[bytes, bytes] = {}


def _describe_stack(question: "ctypes._Pointer[_Question]") -> int | None:
    """The text lives for good, since the allocator reads it after this has returned."""
    innermost, label = sys._current_frames().get(question[0].thread), question[0].text
    places = (
        f"{frame.f_code.co_filename.rpartition('site-packages/')[2]}:{line} {frame.f_code.co_name}"
        for frame, line in (traceback.walk_stack(innermost) if innermost else ())
        # Each call of a PyTorch module has two frames that say nothing.
        if not frame.f_code.co_name.endswith("_call_impl")
    )
    stack = " < ".join(itertools.islice(places, question[0].size)).encode(errors="replace")
    text = label + b" at " + stack if label else stack
    return ctypes.cast(c_char_p(_stacks.setdefault(text, text)), c_void_p).value


def _make_room(question: "ctypes._Pointer[_Question]") -> int:
    asked, context = question[0], contextvars.Context()
    if asked.context:
        context = ctypes.cast(asked.context, ctypes.py_object).value.copy()
    try:
        pool, message = pools.get(asked.pool), asked.text.decode()
        return int(bool(pool and context.run(pool._make_room, asked.size, message, asked.thread)))
    except BaseException:
        # It cannot pass through the engine, and ctypes would give an arbitrary answer.
        traceback.print_exc()
        return 0


_Answer = CFUNCTYPE(c_void_p, POINTER(_Question))


class _List(c_void_p):
    """As a subclass, this is read from a structure in place, and not as a number."""


class _Interpreter(ctypes.Structure):
    _fields_ = (
        ("is_running", c_bool),
        ("has_scopes", c_bool),
        ("context_offset", c_size_t),
        ("type_offset", c_size_t),
        ("contents_offset", c_size_t),
        ("link_type", c_void_p),
        ("tree_types", c_void_p * 4),
        ("traverse_tree", c_void_p * 4),
        ("traverse_context", c_void_p),
        ("make_room", _Answer),
        ("describe_stack", _Answer),
        ("with_stacks", _List),
    )


_interpreter = _Interpreter.in_dll(glue, "interpreter")
_interpreter.make_room, _interpreter.describe_stack = _Answer(_make_room), _Answer(_describe_stack)
_interpreter.is_running = True
keep_for_good((_interpreter, _Link))
atexit.register(setattr, _interpreter, "is_running", False)

_PY_TP_TRAVERSE = 71
_UNKNOWN = f"cannot follow the contexts of Python {sys.version}; 3.10 to 3.14 are known"


def _start_routing() -> None:
    if _interpreter.has_scopes:
        return
    get_slot = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_int)(
        ("PyType_GetSlot", ctypes.pythonapi)
    )
    trees = [it for it in object.__subclasses__() if it.__name__.startswith("hamt")]
    trees = [it for it in trees if it.__module__ == "builtins"]
    if len(trees) != len(_interpreter.tree_types):
        raise Error(_UNKNOWN)
    _interpreter.tree_types[:] = [id(it) for it in trees]
    _interpreter.traverse_tree[:] = [get_slot(it, _PY_TP_TRAVERSE) for it in trees]
    _interpreter.traverse_context = get_slot(contextvars.Context, _PY_TP_TRAVERSE)
    _interpreter.type_offset = object.__basicsize__ - ctypes.sizeof(c_void_p)
    _interpreter.contents_offset, _interpreter.link_type = bytes.__basicsize__ - 1, id(_Link)
    context = contextvars.Context()
    _interpreter.context_offset = context.run(_find_context, context)
    _interpreter.has_scopes = True


def _find_context(context: contextvars.Context) -> int:
    """Where a `PyThreadState` has it, two words before its id. Each Python has another place."""
    state = ctypes.PYFUNCTYPE(c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
    thread = ctypes.PYFUNCTYPE(c_uint64, c_void_p)(("PyThreadState_GetID", ctypes.pythonapi))(state)
    for offset in range(0, 400, 8):
        fields = (c_uint64 * 3).from_address(state + offset)
        if (fields[0], fields[2]) == (id(context), thread):
            return offset
    raise Error(_UNKNOWN)


def connect(allocator: ctypes.CDLL) -> None:
    """For each C++ library that includes cpp/interpreter.h, before its first use."""
    allocator.use_interpreter(glue.current_route)


def watch_refusals(pool: Client) -> None:
    """Has `pool._make_room` called before a request of a Python thread fails."""
    library.da_pool_on_out_of_memory(pool._handle, glue.before_refusal, pool._handle)
