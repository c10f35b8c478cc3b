"""A pool as PyTorch's allocator."""

import ctypes
import threading

import torch

from . import _torch_shim
from ._library import Error
from ._pool import Pool

__all__ = ["use"]

_changing = threading.Lock()
_gpu_pools: dict[int, Pool] = {}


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
        Error: There is no compiler, or PyTorch cannot take the pool.
    """
    kind, _, index = pool.device.partition(":")
    with _changing:
        if kind == "cuda":
            _use_on_gpu(pool, int(index or 0))
        else:
            _use_on_cpu(pool)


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
    if not _gpu_pools:
        if not torch.backends.cuda.is_built():
            raise Error(f"PyTorch {torch.__version__} was built without CUDA")
        if torch.__version__ < "2.11.0.dev0":
            raise Error(f"a CUDA pool needs PyTorch 2.11 or later, not {torch.__version__}")
        if torch.cuda.is_initialized():
            raise Error("PyTorch has already used CUDA; give it the pool before that")
    use_pool = _torch_shim.load("cuda").use_pool
    use_pool.restype = ctypes.c_bool
    if not use_pool(pool._handle, gpu):
        raise Error(f"PyTorch already has a pool for {pool.device}, which cannot be replaced")
    pool._lend()
    _gpu_pools[gpu] = pool
