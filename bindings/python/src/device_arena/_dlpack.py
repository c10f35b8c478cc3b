"""Views of a pool's memory that any array library can take."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object

from . import _interpreter

# DLPack's code for each type, and its bytes.
_DTYPES = {
    **{f"int{8 * size}": (0, size) for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": (1, size) for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": (2, size) for size in (2, 4, 8)},
    "bfloat16": (4, 2),
    "float8_e4m3fn": (10, 1),
    "float8_e5m2": (12, 1),
}


def describe(dtype: object) -> tuple[int, int]:
    """The code and the bytes of a type of PyTorch's or NumPy's, or of its name."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}, which is none of {', '.join(_DTYPES)}")
    return _DTYPES[name]


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class View:
    """Memory for `torch.from_dlpack` and its like. What they make keeps the owner alive."""

    def __init__(
        self,
        owner: object,
        device: str,
        address: int,
        dtype: object,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> None:
        (code, size), (kind, _, index) = describe(dtype), device.partition(":")
        # Pinned memory counts as the CPU's, which every consumer knows.
        self._owner, self._device = owner, (2, int(index or 0)) if kind == "cuda" else (1, 0)
        axes = c_int64 * len(shape)
        self._tensor = _Tensor(
            address, *self._device, len(shape), code, 8 * size, 1, axes(*shape), axes(*strides)
        )

    def rows(self, first: int, count: int) -> "View":
        """A part, along the first axis."""
        tensor, part = self._tensor, object.__new__(View)
        # This view keeps the strides, and the rest.
        part._owner, part._device = self, self._device
        part._tensor = _Tensor.from_buffer_copy(tensor)
        step = tensor.strides[0] * tensor.bits // 8
        part._tensor.data = tensor.data + first * step if count else None
        part._tensor.shape = (c_int64 * tensor.ndim)(count, *tensor.shape[1 : tensor.ndim])
        return part

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self._device):
            raise BufferError("a plane cannot be copied whole: only blocks in use have memory")
        # NumPy cannot write to an array from a capsule that has no version.
        is_versioned = max_version is not None and max_version[0] >= 1
        make_capsule = _interpreter.glue.make_capsule
        make_capsule.restype = py_object
        return make_capsule(ctypes.byref(self._tensor), py_object(self), is_versioned)
