"""A memory pool with a hard limit, for PyTorch, NumPy and ONNX Runtime.

Make a `Pool`, and give it to the `use` of `device_arena.torch`, `device_arena.numpy` or
`device_arena.onnxruntime`. `device_arena.transformers` keeps the prefixes of prompts in it. No
engine is imported until its module is. Warnings go to the logger "device_arena".
"""

from . import _logging
from ._kv_cache import KvCache, KvStats, Sequence
from ._library import AsleepError, Error, OutOfMemoryError, version
from ._plane import Plane
from ._pool import Pool, Stats
from ._sleep import Slept

__all__ = [
    "AsleepError",
    "Error",
    "KvCache",
    "KvStats",
    "OutOfMemoryError",
    "Plane",
    "Pool",
    "Sequence",
    "Slept",
    "Stats",
    "__version__",
]
__version__: str = version()
del version
_logging.start()
