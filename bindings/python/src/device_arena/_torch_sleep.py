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

from . import _garbage, _interpreter, _sleep, _torch_shim, _torchscript
from ._buffers import Buffers
from ._library import AsleepError, Error
from ._pool import Pool

gpu_pools: dict[int, Pool] = {}
"""Those that PyTorch has been given."""

_PARTS = (
    *("_indices", "_values", "values"),
    *("crow_indices", "col_indices", "ccol_indices", "row_indices"),
    *("_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets"),
    *("q_per_channel_scales", "q_per_channel_zero_points"),
)
"""The methods that give the tensors within a sparse, nested or quantised one."""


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
                path, pages = _full_path(pool), _sleep.awake_pages(*parts)
                if is_discarding and pool.is_asleep:
                    self._buffers.check_discard(path)
                self._buffers.save(found.modules, pages, path, is_discarding)
                # Other threads' calls are refused from now on, and not only after the copies.
                for part in parts:
                    self._shim.guard_held(part, *found.addresses, pin)
            yield
        finally:
            try:
                self._shim.guard_sleeping(pool._handle, *found.addresses)
            finally:
                self._shim.unpin(pin)
            # Another thread may have made a tensor before the pool began to refuse it.
            if root.stats().allocations != allocations:
                later = _Found()
                self._shim.guard_sleeping(pool._handle, *later.addresses)

    def settle(self, pool: Pool) -> None:
        if self._serves(pool):
            with _sleep.bookkeeping:
                self._shim.settle(pool._handle)
                if self._graphs:
                    self._graphs.settle(pool)
                self._buffers.restore()


class _PrivatePools(c_void_p):
    """A list that keeps PyTorch's private pools from being destroyed."""

    def __del__(self, load: Callable[[str], ctypes.CDLL] = _torch_shim.load) -> None:
        load("cuda").drop_private_pools(self)


def _gpu_of(pool: Pool) -> int | None:
    return next((gpu for gpu, it in gpu_pools.items() if it._family is pool._family), None)


def _full_path(pool: Pool) -> bytes:
    return b"%d%s" % (pool._family.addresses.start, pool._path)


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
    """What PyTorch keeps for it, of which Python may have no object yet."""
    if isinstance(it, torch.jit.ScriptModule):
        yield from _torchscript.values(it)
    elif isinstance(it, list | tuple):
        yield from it
    elif isinstance(it, dict):
        yield from it.values()
    elif isinstance(it, torch.Tensor):
        # A subclass that wraps tensors has them as attributes, and makes new ones without end.
        is_wrapper = type(it).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if not is_wrapper and (it.layout != torch.strided or it.is_nested or it.is_quantized):
            for name in _PARTS:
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


def _between_copies(own: Callable[..., None]) -> Callable[..., None]:
    """A sleep that has found no capture waits for the GPU, to copy buffers. That would ruin one."""

    @functools.wraps(own)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        with _sleep.bookkeeping:
            own(*args, **kwargs)

    return capture_begin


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
            kind.capture_begin = _between_copies(self._noting(kind.capture_begin))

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
