"""The `with` blocks of a pool, and `wrap`."""

import contextvars
import functools
import inspect
import sys
import threading
import types
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any

from . import _interpreter
from ._interpreter import Scope
from ._library import Error

RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Blocks:
    """The open `with` blocks of one pool, and the work that it wraps.

    The reservation ends once a block has ended and nothing of either kind is left.
    """

    def __init__(self, release: Callable[[], object]) -> None:
        self._release = release
        # The collector can close a generator, and so end a block, while this is held.
        self._lock = threading.RLock()
        self._open: dict[int, tuple[Scope, int | None]] = {}
        self._holds: set[object] = set()
        self._has_ended = False

    @property
    def is_busy(self) -> bool:
        return bool(self._open or self._holds)

    def begin(self, scope: Scope, caller: types.FrameType) -> None:
        with self._lock:
            self._open[id(scope)] = (scope, _generator_of(caller))
        scope.begin()

    def find(self, caller: types.FrameType) -> Scope:
        """Several threads can be in blocks of one pool, and a generator can change threads."""
        with self._lock:
            blocks, generator = self._open.copy(), _generator_of(caller)
            same = [key for key, it in blocks.items() if it[1] == generator] or list(blocks)
            here = [id(it) for it in _interpreter.open_scopes() if id(it) in same]
            return blocks[(here or same)[0]][0]

    def end(self, scope: Scope, failure: BaseException | None) -> None:
        """A second call finishes one that was interrupted."""
        with self._lock:
            self._open.pop(id(scope), None)
            self._has_ended = True
        try:
            end_scope(scope, failure)
        finally:
            self._release_if_over()

    def hold(self, key: object) -> None:
        with self._lock:
            self._holds.add(key)

    def let_go(self, key: object) -> None:
        with self._lock:
            self._holds.discard(key)
        self._release_if_over()

    def _release_if_over(self) -> None:
        with self._lock:
            is_over = self._has_ended and not self.is_busy
        if is_over:
            self._release()


def end_scope(scope: Scope, failure: BaseException | None) -> None:
    if not scope.end() and (failure is None or isinstance(failure, GeneratorExit)):
        raise Error(
            f"a `with` block of {scope.pool!r} was left in another thread or context than it began "
            f"in, so it did not apply throughout; pass the function or generator to pool.wrap"
        )


def _generator_of(frame: types.FrameType) -> int | None:
    return id(frame) if frame.f_code.co_flags & RESUMABLE else None


class _Hold:
    """Keeps a pool's reservation until it is ended or dropped."""

    _blocks: Blocks | None = None

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        blocks.hold(id(self))

    def end(self) -> None:
        if blocks := self._blocks:
            blocks.let_go(id(self))
            self._blocks = None

    def __del__(self) -> None:
        self.end()


class Lease:
    """A pool and its reservation, for work that runs in steps."""

    def __init__(self, blocks: Blocks, make_scope: Callable[[], Scope]) -> None:
        # The work's own `with` blocks stay in this, between its steps and away from its caller.
        self.context = contextvars.copy_context()
        self._scope, self._hold = make_scope(), _Hold(blocks)
        self.context.run(self._scope.begin)

    def end(self) -> None:
        if hasattr(self, "_hold"):
            self._scope.end()
            self._hold.end()

    def __del__(self) -> None:
        self.end()


def wrap(work: Any, blocks: Blocks, make_scope: Callable[[], Scope]) -> Any:
    if inspect.isgenerator(work):
        return _generator(work, Lease(blocks, make_scope))
    if inspect.isasyncgen(work):
        lease = Lease(blocks, make_scope)
        return _async_generator_function(lambda: work, lambda: lease)()
    if inspect.iscoroutine(work):
        return _coroutine(work, Lease(blocks, make_scope))
    if not callable(work):
        raise TypeError(f"work is {work!r}, which is not a function, generator or coroutine")

    # The pool's block may end before another thread has begun the call.
    until_called = _Hold(blocks)

    def make_lease() -> Lease:
        lease = Lease(blocks, make_scope)
        until_called.end()
        return lease

    # Frameworks look at the kind of a function, so the wrapper is of the same.
    def function(*args: Any, **kwargs: Any) -> Any:
        scope = make_scope()

        def end() -> None:
            scope.end()
            until_called.end()
            blocks.let_go(id(scope))

        try:
            blocks.hold(id(scope))
            scope.begin()
            result = work(*args, **kwargs)
            if isinstance(result, _LAZY):
                result = wrap(result, blocks, make_scope)
            end()
        except BaseException:
            # Ctrl-C may have come in the middle of the first `end`.
            end()
            raise
        return result

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from function(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    wrapper = function
    if inspect.isgeneratorfunction(work):
        wrapper = generator
    elif inspect.iscoroutinefunction(work):
        wrapper = coroutine
    elif inspect.isasyncgenfunction(work):
        wrapper = _async_generator_function(work, make_lease)
    return functools.wraps(work)(wrapper)


_LAZY = (types.GeneratorType, types.AsyncGeneratorType, types.CoroutineType)


@types.coroutine
def _steps(work: Any, context: contextvars.Context) -> Generator[Any, Any, Any]:
    """`yield from work`, with each step in that context."""
    step, sent = work.send, None
    while True:
        try:
            # No variable keeps the item, which may be a tensor.
            items = [context.run(step, sent)]
        except StopIteration as stop:
            return stop.value
        finally:
            sent = None
        try:
            step, sent = work.send, (yield items.pop())
        except GeneratorExit:
            context.run(work.close)
            raise
        except BaseException as thrown:
            step, sent = work.throw, thrown


def _generator(work: Generator[Any, Any, Any], lease: Lease) -> Generator[Any, Any, Any]:
    try:
        return (yield from _steps(work, lease.context))
    finally:
        lease.end()


async def _coroutine(work: Coroutine[Any, Any, Any], lease: Lease) -> Any:
    try:
        return await _steps(work, lease.context)
    finally:
        lease.end()


def _async_generator_function(work: Any, make_lease: Callable[[], Lease]) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        lease, inner = make_lease(), work(*args, **kwargs)
        try:
            step = _first_step(inner)
            while True:
                try:
                    items = [await _steps(step, lease.context)]
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield items.pop()))
                except GeneratorExit:
                    await _steps(inner.aclose(), lease.context)
                    raise
                except BaseException as thrown:
                    step = inner.athrow(thrown)
        finally:
            lease.end()

    return wrapper


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Hides the generator from the event loop, which would close it in a context of its own."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
