"""PyTorch's part in sleep. cpp/sleep.h is the other side.

PyTorch asks a flag of the storage before it gives out a tensor's address, so a tensor that sleeps
raises wherever it is used, and one that is awake costs nothing. An allocator never sees a storage,
so they are found through the collector.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import c_char_p, c_size_t, c_void_p
from typing import Any

import torch

from . import _garbage, _inner, _interpreter, _sleep, _torch_shim
from ._buffers import Buffers, between_copies
from ._library import AsleepError, Error
from ._pool import Pool

gpu_pools: dict[int, Pool] = {}
"""Those that PyTorch has been given."""


class Engine:
    """What `_sleep` asks of PyTorch, on one kind of device."""

    def __init__(self, kind: str) -> None:
        self._kind, self._shim = kind, _torch_shim.load(kind)
        self._graphs = _Graphs() if kind == "cuda" else None
        self._buffers = Buffers(kind)

    def _serves(self, pool: Pool) -> bool:
        return pool.device.startswith(self._kind)

    def private_pools(self, pool: Pool) -> list[_sleep.PrivatePool]:
        gpu = _gpu_of(pool)
        if not self._serves(pool) or gpu is None:
            return []
        listed, take = _PrivatePools(), self._shim.take_private_pool
        take.restype = c_void_p
        self._shim.list_private_pools(gpu, pool._path, ctypes.byref(listed))
        found: list[_sleep.PrivatePool] = []
        path = c_char_p()
        while handle := take(listed, ctypes.byref(owner := _PrivatePools()), ctypes.byref(path)):
            found.append(_sleep.PrivatePool(c_void_p(handle), path.value or b"", owner))
        return found

    def prepare(self, pool: Pool) -> None:
        if self._graphs and _gpu_of(pool) is not None:
            self._graphs.prepare_for_sleep(pool)

    @contextlib.contextmanager
    def guard(self, pool: Pool, parts: list[c_void_p], is_discarding: bool) -> Iterator[None]:
        if not self._serves(pool):
            yield
            return
        root = pool._lineage()[-1]
        allocations, found = root.stats().allocations, _Found()
        found.check_opaque(pool)
        pin = c_void_p(id(found))
        try:
            # No other thread is then copying the buffers when their pages go.
            with _sleep.bookkeeping:
                path, homes = _full_path(pool), _homes(pool, self.private_pools(pool), parts)
                if is_discarding:
                    self._buffers.check_discard(path, homes[path])
                self._buffers.save(found.modules, path, homes, is_discarding)
                # Other threads' calls are refused from now on, and not only after the copies.
                for part in parts:
                    self._shim.guard_held(part, *found.addresses, pin)
            yield
        finally:
            try:
                self._guard_sleeping(pool, found)
            finally:
                self._shim.unpin(pin)
            # Another thread may have made a tensor before the pool began to refuse it.
            if root.stats().allocations != allocations:
                self._guard_sleeping(pool, _Found())

    def _guard_sleeping(self, pool: Pool, found: "_Found") -> None:
        with _sleep.bookkeeping:
            self._shim.guard_sleeping(pool._handle, *found.addresses)

    def settle(self, pool: Pool) -> None:
        if self._serves(pool):
            with _sleep.bookkeeping:
                self._shim.settle(pool._handle)
                if self._graphs:
                    self._graphs.settle(pool)
                falling = tuple(_full_path(pool, it) for it in tuple(pool._family.falling))
                self._buffers.restore(_full_path(pool, b""), falling)


class _PrivatePools(c_void_p):
    """A list that keeps PyTorch's private pools from being destroyed."""

    def __del__(self, load: Callable[[str], ctypes.CDLL] = _torch_shim.load) -> None:
        load("cuda").drop_private_pools(self)


def _gpu_of(pool: Pool) -> int | None:
    return next((gpu for gpu, it in gpu_pools.items() if it._family is pool._family), None)


def _full_path(pool: Pool, path: bytes | None = None) -> bytes:
    """The pool's path, or another of its family, as one that no other family has."""
    return b"%d:%s" % (pool._family.addresses.start, pool._path if path is None else path)


def _homes(
    pool: Pool, private: list[_sleep.PrivatePool], parts: list[c_void_p]
) -> dict[bytes, list[range]]:
    """The pages that would sleep, by full path and the innermost pool first."""
    inner = [(it.path, it.handle) for it in private]
    inner += [(it._path, it._handle) for it in pool._descendants()]
    homes: dict[bytes, list[range]] = {}
    for path, handle in sorted(inner, key=lambda it: -len(it[0])):
        homes.setdefault(_full_path(pool, path), []).extend(_sleep.awake_pages(handle))
    return homes | {_full_path(pool): _sleep.awake_pages(*parts)}


class _Found:
    """The storages that Python has, and those that it can reach. They last as long as this does,
    even if another thread gives their tensors new ones."""

    def __init__(self) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._opaque: list[int] = []
        fresh = _garbage.instances_of(
            torch.Tensor, torch.UntypedStorage, torch.nn.Module, frozen_too=True
        )
        self.modules = [it for it in fresh if issubclass(type(it), torch.nn.Module)]
        seen = dict[int, object]()
        with torch._C.DisableTorchFunction():
            while fresh:
                it = fresh.pop()
                if it is None or id(it) in seen:
                    continue
                seen[id(it)] = it
                # An object may be half made, a subclass may raise anything, and a node may have
                # released its tensors.
                with contextlib.suppress(Exception):
                    self._note(it)
                with contextlib.suppress(Exception):
                    fresh.extend(_parts_of(it))
        count = len(self._storages)
        self.addresses = (c_void_p * count)(*self._storages), c_size_t(count)

    def _note(self, it: object) -> None:
        if isinstance(it, torch.Tensor):
            if it.is_mkldnn:
                self._opaque.append(torch.ops.mkldnn.data_ptr(it))
            elif torch._C._has_storage(it):
                it = torch.Tensor.untyped_storage(it)
        if isinstance(it, torch.UntypedStorage):
            self._storages[it._cdata] = it

    def check_opaque(self, pool: Pool) -> None:
        pages = _sleep.awake_pages(pool._handle) if self._opaque else []
        if any(it in run for run in pages for it in self._opaque):
            raise Error(
                "the pool has an mkldnn tensor, which PyTorch would use unchecked while it is "
                "asleep; call to_dense() on it, or make it outside the pool"
            )


def _parts_of(it: Any) -> Iterator[object]:
    """What PyTorch keeps for it, which the collector may not know."""
    if isinstance(it, torch.nn.Module):
        yield from (
            part for part in tuple(vars(it).values()) if issubclass(type(part), _inner.SCRIPTS)
        )
    if isinstance(it, _inner.SCRIPTS):
        yield from _inner.of_script(it)
    elif isinstance(it, list | tuple):
        yield from it
    elif isinstance(it, dict):
        yield from it.values()
    elif isinstance(it, torch.Tensor):
        yield from _inner.of_tensor(it)
        if it.requires_grad:
            yield it.grad if it.is_leaf or it.retains_grad else None
            yield it.grad_fn
    elif hasattr(it, "next_functions"):
        yield from (node for node, _ in it.next_functions)
        for name in _saved_names(type(it)):
            saved = getattr(it, name)
            yield from (part.data for part in (saved if isinstance(saved, tuple) else [saved]))


_saved_names_by_class = weakref.WeakKeyDictionary[type, list[str]]()


def _saved_names(node: type) -> list[str]:
    if node not in _saved_names_by_class:
        _saved_names_by_class[node] = [it for it in dir(node) if it.startswith("_raw_saved_")]
    return _saved_names_by_class[node]


class _Graphs:
    """Notes the pool in which each graph is captured, and refuses its replay while that sleeps."""

    def __init__(self) -> None:
        # Only a path, since a request's pool has its reservation until it is dropped.
        self._homes = weakref.WeakKeyDictionary[object, bytes]()
        self._asleep_in = weakref.WeakKeyDictionary[object, Pool]()
        self._choosing = threading.RLock()
        self._graphs_share_workspaces = False
        kinds = (getattr(torch._C, it, None) for it in ("_CUDAGraph", "_acceleratorGraph"))
        self._own_replays = {it: vars(it)["replay"] for it in kinds if it}
        for kind in self._own_replays:
            kind.capture_begin = between_copies(self._noting(kind.capture_begin))

    def _noting(self, own: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(own)
        def capture_begin(graph: object, *args: Any, **kwargs: Any) -> None:
            if any(it._family.last_child for it in gpu_pools.values()):
                self._drop_workspaces()
            else:
                self._graphs_share_workspaces = True
            if not (root := gpu_pools.get(torch.cuda.current_device())):
                return own(graph, *args, **kwargs)
            if (home := root._serving()).is_asleep:
                raise AsleepError(f"cannot capture a graph in {home!r}, which is asleep")
            self._homes[graph] = _full_path(home)
            self._asleep_in.pop(graph, None)
            # What PyTorch makes here, such as a generator's state, is for all graphs.
            scope = _interpreter.Scope(root, root._family.given, path=home._path)
            try:
                scope.begin()
                return own(graph, *args, **kwargs)
            finally:
                scope.end()

        return capture_begin

    def _drop_workspaces(self) -> None:
        """Before version 2.16, PyTorch keeps a workspace of cuBLAS for each stream. It lies in the
        pool that multiplied there first, and others would go on using it while that one sleeps."""
        shim = _torch_shim.load("cuda")
        try:
            # A graph from before there were children may use one. No child has that.
            shim.ignore_frees(self._graphs_share_workspaces)
            torch._C._cuda_clearCublasWorkspaces()
        finally:
            shim.ignore_frees(False)
        self._graphs_share_workspaces = False

    def prepare_for_sleep(self, pool: Pool) -> None:
        if pool._parent and torch.cuda.is_initialized():
            self._drop_workspaces()
        innermost_first = sorted(pool._descendants(), key=lambda it: -len(it._path))
        for graph in filter(None, (it() for it in self._homes.keyrefs())):
            homes = (it for it in innermost_first if self._homes[graph].startswith(_full_path(it)))
            if home := next(homes, None):
                self._asleep_in[graph] = home
        self._choose_replay()

    def settle(self, pool: Pool) -> None:
        with _sleep.bookkeeping:
            awake = _sleep.awake_within(pool)
            for graph in filter(None, (it() for it in self._asleep_in.keyrefs())):
                if self._asleep_in.get(graph) in awake:
                    self._asleep_in.pop(graph, None)
        self._choose_replay()

    def _choose_replay(self) -> None:
        with self._choosing:
            for kind, own in self._own_replays.items():
                kind.replay = self._guarded(own) if self._asleep_in else own

    def _guarded(self, own: Any) -> Callable[[object], None]:
        def replay(graph: object) -> None:
            home = self._asleep_in.get(graph)
            if home and home.is_asleep:
                raise AsleepError(f"the graph was captured in {home!r}, which is asleep; wake it")
            own.__get__(graph)()

        return replay
