"""The C library, as device_arena.h declares it."""

import ctypes
from ctypes import POINTER, c_char_p, c_size_t, c_uint64, c_void_p
from importlib import resources
from pathlib import Path

NATIVE = Path(str(resources.files("device_arena_native") / "device_arena.h")).parent
library = ctypes.CDLL(str(NATIVE / "libdevice_arena.so"))


class Error(Exception):
    """A device is missing, or the system, a driver or an engine refused a call."""


class OutOfMemoryError(Error, MemoryError):
    """The limit, the capacity or the system's memory is too small."""


class _Struct(ctypes.Structure):
    def __init__(self, **fields: int) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class DeviceOptions(_Struct):
    _fields_ = (("struct_size", c_size_t), ("capacity", c_size_t), ("alignment", c_size_t))


class PoolOptions(_Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("limit", c_size_t),
        ("trim_after_ms", c_uint64),
        ("tracking", c_uint64),
    )


class PoolStats(_Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("live_bytes", c_size_t),
        ("live_peak", c_size_t),
        ("held_bytes", c_size_t),
        ("held_peak", c_size_t),
        ("high_water", c_size_t),
        ("live_blocks", c_size_t),
        ("allocations", c_uint64),
        ("failures", c_uint64),
    )


# DA_INVALID_INPUT, DA_OVERFLOW and DA_OUT_OF_MEMORY.
_EXCEPTIONS: dict[int, type[Exception]] = {1: ValueError, 2: ValueError, 3: OutOfMemoryError}


def _check(status: int, *_call: object) -> None:
    if status != 0:
        raise _EXCEPTIONS.get(status, Error)(library.da_last_error().decode())


def _declare(name: str, *argument_types: type) -> None:
    function = getattr(library, name)
    function.argtypes, function.errcheck = argument_types, _check


library.da_last_error.restype = c_char_p
_declare("da_parse_size", c_char_p, POINTER(c_size_t))
_declare("da_text_destroy", c_void_p)
_declare("da_device_open", c_char_p, POINTER(DeviceOptions), POINTER(c_void_p))
_declare("da_device_destroy", c_void_p)
_declare("da_pool_create_with", c_void_p, POINTER(PoolOptions), POINTER(c_void_p))
_declare("da_pool_set_limit", c_void_p, c_size_t)
_declare("da_pool_get_limit", c_void_p, POINTER(c_size_t))
_declare("da_pool_available", c_void_p, POINTER(c_size_t))
_declare("da_pool_trim", c_void_p, c_size_t)
_declare("da_pool_get_stats", c_void_p, POINTER(PoolStats))
_declare("da_pool_report", c_void_p, POINTER(c_void_p))
_declare("da_pool_start_recording", c_void_p)
_declare("da_pool_finish_recording", c_void_p, POINTER(c_void_p))
_declare("da_pool_register_onnxruntime", c_void_p, c_void_p)
_declare("da_pool_destroy", c_void_p)


def version() -> str:
    number = library.da_version()
    return f"{number // 1_000_000}.{number // 1000 % 1000}.{number % 1000}"


def take_text(text: c_void_p) -> bytes:
    """Copies a text that the library has made, and destroys it."""
    try:
        return ctypes.string_at(text)
    finally:
        library.da_text_destroy(text)
