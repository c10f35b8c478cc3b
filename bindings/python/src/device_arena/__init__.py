"""A memory pool with a hard limit, for PyTorch and ONNX Runtime.

Make a `Pool`, and give it to `device_arena.torch.use` or `device_arena.onnxruntime.use`. Neither
engine is imported until its module is.
"""

from ._library import Error, OutOfMemoryError, version
from ._pool import Pool, Stats

__all__ = ["Error", "OutOfMemoryError", "Pool", "Stats", "__version__"]
__version__: str = version()
del version
