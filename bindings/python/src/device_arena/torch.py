"""A pool as PyTorch's allocator."""

import ctypes
import functools
import os
import threading

import torch

from . import _adopt, _garbage, _importing, _sleep, _torch_shim, _torch_sleep, _weights
from ._library import Error
from ._pool import Pool

__all__ = ["adopt", "stop_using", "use"]

_NCCL_HOOK = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
_changing = threading.Lock()
_gpu_pools = _torch_sleep.gpu_pools
_in_use: dict[torch.device, Pool] = {}
_own_constructor = vars(torch.UntypedStorage).get("__new__")
_garbage.refusals.add(torch.OutOfMemoryError)


def use(pool: Pool) -> None:
    """Makes `pool` serve every tensor of its device from now on, on every thread.

    A request over the limit raises `torch.OutOfMemoryError`, and the next one can succeed. The pool
    lives as long as the process.

    On the CPU, tensors that were made earlier stay valid where they are, and a later call can
    switch to another pool. A forked process, such as a `DataLoader` worker, has a copy of the pool.

    A CUDA pool must be given before PyTorch first uses CUDA. A GPU that is given none gets one
    without a limit. Graphs, `MemPool`, the statistics and snapshots work as on PyTorch's own
    allocator, but a tensor cannot be shared with another process.
    **That has not yet been run on a GPU.**

    The first call compiles a small allocator against the installed PyTorch, with `$CXX` or `c++`,
    and keeps it in `$XDG_CACHE_HOME/device-arena` or `~/.cache/device-arena`.

    Raises:
        ValueError: It is a child of a CUDA pool.
        Error: There is no compiler, or PyTorch cannot take the pool.
    """
    device = _device_of(pool)
    with _changing:
        if device.type == "cuda":
            _use_on_gpu(pool, device.index)
        else:
            _use_on_cpu(pool)
        _take_part_in_sleep(device.type)
        pool._family.describe_weights = functools.partial(_weights.describe_outside, device)
        replaced, _in_use[device] = _in_use.get(device), pool
    if replaced and replaced._family is not pool._family:
        replaced.trim()


def stop_using(pool: Pool) -> None:
    """Undoes `use(pool)`. Its tensors stay valid, and its pages go back as they become free.

    On a GPU, graphs and `MemPool` stay with the pool, and only the same pool can be given again.
    """
    device = _device_of(pool)
    with _changing:
        if _in_use.get(device) is not pool:
            raise ValueError(f"PyTorch is not using {pool!r}")
        if device.type == "cuda":
            _torch_shim.load("cuda").stop_using(device.index)
        else:
            _torch_shim.load("cpu").stop_using()
            del torch.UntypedStorage.__new__
            if _own_constructor:
                torch.UntypedStorage.__new__ = _own_constructor
        del _in_use[device]
    pool.trim()


def adopt(module: torch.nn.Module) -> None:
    """Moves a module's weights and buffers into the pools that serve their devices.

    `from_pretrained` leaves weights in a mapped file, outside the limit. They move one at a time
    and stay the same objects, so tied weights stay tied and an optimiser keeps working. Memory that
    is shared with another process stays where it is, as do sparse and quantised tensors and those
    whose storage has been released. No other thread may use the module meanwhile.

    In the `with` block of a child they move into that, from other pools of its family too, and so
    sleep with it. There `from_pretrained` does this by itself.

    Raises:
        Error: No pool is in use.
        torch.OutOfMemoryError: They do not all fit. The module still works.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module is a {type(module).__name__}, not a torch.nn.Module")
    if not _in_use:
        raise Error("PyTorch has no pool; call device_arena.torch.use first")
    _adopt_into_children(module)
    _adopt_outside(module)


def _adopt_outside(module: torch.nn.Module) -> None:
    for device, pool in list(_in_use.items()):
        tensors, inside = _adopt.plain_tensors(module), pool._family.addresses
        _adopt.move(it for it in tensors if it.device == device and it.data_ptr() not in inside)


def _adopt_into_children(module: torch.nn.Module) -> None:
    """On the devices on which a child is serving."""
    for device, pool in list(_in_use.items()):
        child = pool._serving()
        if child is pool or not child._parent:
            continue
        pages, moving = _sleep.awake_pages(child._handle), []
        for it in _adopt.plain_tensors(module):
            if it.device == device and not any(it.data_ptr() in run for run in pages):
                is_outside = it.data_ptr() not in pool._family.addresses
                if is_outside or _adopt.owns_its_memory(it):
                    moving.append(it)
        _adopt.move(moving)


@functools.cache
def _take_part_in_sleep(kind: str) -> None:
    if not _sleep.engines:
        # It leaves weights in a mapped file, or makes them on threads that no child serves.
        _importing.after_from_pretrained(_adopt_into_children)
    _sleep.engines.append(_torch_sleep.Engine(kind))


def _device_of(pool: Pool) -> torch.device:
    kind, _, index = pool.device.partition(":")
    return torch.device("cuda", int(index or 0)) if kind == "cuda" else torch.device("cpu")


def _use_on_cpu(pool: Pool) -> None:
    use_pool = _torch_shim.load("cpu").use_pool
    use_pool.restype = ctypes.c_void_p
    allocator = use_pool(pool._lend())
    if allocator is None:
        raise Error("another library has given PyTorch a CPU allocator of a higher priority")

    # `copy.deepcopy` and `pickle` make their storages through this constructor, which takes
    # PyTorch's default allocator, and not its current one, unless it is told otherwise.
    def new_storage(cls: type, *sizes: object, **options: object) -> object:
        device = options.get("device")
        if "allocator" not in options and (device is None or torch.device(device).type == "cpu"):
            options.pop("device", None)
            options["allocator"] = allocator
        return torch._C.StorageBase.__new__(cls, *sizes, **options)

    torch.UntypedStorage.__new__ = staticmethod(new_storage)


def _use_on_gpu(pool: Pool, gpu: int) -> None:
    if pool._parent:
        raise ValueError(f"{pool!r} is a child: give PyTorch its parent, and enter it with `with`")
    if not _gpu_pools:
        if not torch.backends.cuda.is_built():
            raise Error(f"PyTorch {torch.__version__} was built without CUDA")
        if torch.__version__ < "2.11.0.dev0":
            raise Error(f"a CUDA pool needs PyTorch 2.11 or later, not {torch.__version__}")
        if torch.cuda.is_initialized():
            raise Error("PyTorch has already used CUDA; give it the pool before that")
        for name in _NCCL_HOOK, _NCCL_HOOK.removeprefix("TORCH_"):
            if os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true"):
                raise Error(f"{name} would have NCCL use pages after they have moved; unset it")
        # NCCL would register a graph's buffers, and go on using their old pages after a sleep.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    use_pool = _torch_shim.load("cuda").use_pool
    use_pool.restype = ctypes.c_bool
    if not use_pool(pool._handle, gpu):
        raise Error(f"PyTorch already has a pool for {pool.device}, which cannot be replaced")
    pool._lend()
    if not _gpu_pools:
        _show_limits()
    _gpu_pools[gpu] = pool


def _show_limits() -> None:
    """Has `mem_get_info` give as free what a limit leaves, since libraries size a model by that.

    The total stays the GPU's: transformers takes 1.2 GiB off it, and fails if nothing is left.
    """
    ask_driver, room = torch.cuda.mem_get_info, _torch_shim.load("cuda").room_under_limit
    room.restype = ctypes.c_size_t

    @functools.wraps(ask_driver)
    def mem_get_info(device: torch.device | str | int | None = None) -> tuple[int, int]:
        free, total = ask_driver(device)
        return min(free, room(torch.cuda._get_device_index(device, optional=True))), total

    torch.cuda.mem_get_info = torch.cuda.memory.mem_get_info = mem_get_info
