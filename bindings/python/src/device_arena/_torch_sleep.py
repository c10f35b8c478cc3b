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

from . import _garbage, _interpreter, _sleep, _torch_shim
from ._library import AsleepError
from ._pool import Pool

gpu_pools: dict[int, Pool] = {}
"""Those that PyTorch has been given."""

_SPARSE_PARTS = (
    *("_indices", "_values", "values"),
    *("crow_indices", "col_indices", "ccol_indices", "row_indices"),
)


class Engine:
    """What `_sleep` asks of PyTorch, on one kind of device."""

    def __init__(self, kind: str) -> None:
        self._kind, self._shim = kind, _torch_shim.load(kind)
        self._graphs = _Graphs() if kind == "cuda" else None

    def _serves(self, pool: Pool) -> bool:
        return pool.device.startswith(self._kind)

    def private_pools(self, pool: Pool) -> list[_sleep.PrivatePool]:
        gpu = _gpu_of(pool)
        if not self._serves(pool) or gpu is None:
            return []
        owner, read = _PrivatePools(), self._shim.private_pool_at
        read.restype = c_void_p
        self._shim.list_private_pools(gpu, pool._path, ctypes.byref(owner))
        found: list[_sleep.PrivatePool] = []
        path = c_char_p()
        while handle := read(owner, c_size_t(len(found)), ctypes.byref(path)):
            found.append(_sleep.PrivatePool(c_void_p(handle), path.value or b"", owner))
        return found

    @contextlib.contextmanager
    def guard(self, pool: Pool) -> Iterator[None]:
        if not self._serves(pool):
            yield
            return
        if self._graphs and _gpu_of(pool) is not None:
            self._graphs.prepare_for_sleep(pool)
        owners = _everything_with_a_storage()
        storages = list({_storage_of(it) for it in owners})
        found = ((c_void_p * len(storages))(*storages), c_size_t(len(storages)))
        # Other threads' calls are refused from now on, and not only once the copies have been made.
        for it in pool._descendants():
            self._shim.guard_held(it._handle, *found)
        try:
            yield
        finally:
            self._shim.guard_sleeping(pool._handle, *found)
            del owners

    def settle(self, pool: Pool) -> None:
        if self._serves(pool):
            self._shim.settle(pool._handle)
            if self._graphs:
                self._graphs.settle(pool)


class _PrivatePools(c_void_p):
    """A list that keeps PyTorch's private pools from being destroyed."""

    def __del__(self, load: Callable[[str], ctypes.CDLL] = _torch_shim.load) -> None:
        load("cuda").drop_private_pools(self)


def _gpu_of(pool: Pool) -> int | None:
    return next((gpu for gpu, it in gpu_pools.items() if it._family is pool._family), None)


def _full_path(pool: Pool) -> bytes:
    return b"%d%s" % (pool._family.addresses.start, pool._path)


def _storage_of(it: Any) -> int:
    return int(it._cdata if isinstance(it, torch.UntypedStorage) else torch._C._storage_address(it))


def _everything_with_a_storage() -> list[Any]:
    """The tensors and storages that Python has, and those that it can reach through them."""
    fresh = _garbage.instances_of(
        torch.Tensor, torch.UntypedStorage, torch.jit.ScriptModule, frozen_too=True
    )
    found, seen = [], dict[int, object]()
    with torch._C.DisableTorchFunction():
        while fresh:
            it = fresh.pop()
            if it is None or id(it) in seen:
                continue
            seen[id(it)] = it
            # An object may be half made, and a node may have released its tensors.
            with contextlib.suppress(RuntimeError, AttributeError):
                if isinstance(it, torch.UntypedStorage) or _has_storage(it):
                    found.append(it)
                fresh.extend(_parts_of(it))
    return found


def _has_storage(it: object) -> bool:
    return isinstance(it, torch.Tensor) and torch._C._has_storage(it)


def _parts_of(it: Any) -> Iterator[object]:
    """What PyTorch keeps for it, of which Python may have no object yet."""
    if isinstance(it, torch.jit.ScriptModule):
        yield from (*it.parameters(), *it.buffers())
    elif isinstance(it, torch.Tensor):
        if it.layout != torch.strided:
            for name in _SPARSE_PARTS:
                with contextlib.suppress(RuntimeError), torch.no_grad():
                    yield getattr(it, name)()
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
            kind.capture_begin = self._noting(kind.capture_begin)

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
        awake = [it for it in pool._descendants() if not it.is_asleep]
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
