"""The C library, as device_arena.h declares it."""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from importlib import resources
from pathlib import Path

NATIVE = Path(str(resources.files("device_arena_native") / "device_arena.h")).parent
library = ctypes.CDLL(str(NATIVE / "libdevice_arena.so"))


class Error(Exception):
    """A device is missing, or the system, a driver or an engine refused a call."""


class OutOfMemoryError(Error, MemoryError):
    """The limit, the capacity or the system's memory is too small."""

    is_temporary: bool = False
    """Whether the same request may be served once others have freed their memory."""


class AsleepError(Error, RuntimeError):
    """The call needs the memory of a pool that is asleep."""


class _Struct(ctypes.Structure):
    def __init__(self, **fields: object) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class DeviceOptions(_Struct):
    _fields_ = (("struct_size", c_size_t), ("capacity", c_size_t), ("alignment", c_size_t))


class PoolOptions(_Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("limit", c_size_t),
        ("trim_after_ms", c_uint64),
        ("tracking", c_uint64),
        ("limit_share", ctypes.c_double),
    )


class ChildOptions(_Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("limit", c_size_t),
        ("reserve", c_size_t),
        ("wait_ms", c_uint64),
        ("for_graphs", c_uint64),
    )


class AdmitOptions(_Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("reserve", c_size_t),
        ("wait_ms", c_uint64),
        ("under", c_void_p),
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
        ("sleeping_bytes", c_size_t),
    )


class KvOptions(_Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("block_tokens", c_size_t),
        ("max_blocks", c_size_t),
        ("zeroed", c_uint64),
        ("stream", c_void_p),
        ("window", c_size_t),
        ("keep_first", c_size_t),
        ("spill_to", c_void_p),
        ("null_block", c_uint64),
        ("plane_token_bytes", POINTER(c_size_t)),
        ("save_prefixes", c_uint64),
    )


class KvFigures(_Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("live_blocks", c_size_t),
        ("idle_blocks", c_size_t),
        ("spare_blocks", c_size_t),
        ("prompt_tokens", c_uint64),
        ("hit_tokens", c_uint64),
        ("evictions", c_uint64),
        ("lower_hit_tokens", c_uint64),
        ("spills", c_uint64),
    )


class Prompt(_Struct):
    _fields_ = (
        ("struct_size", c_size_t),
        ("tokens", POINTER(c_uint32)),
        ("len", c_size_t),
        ("name_space", c_char_p),
        ("keys", c_void_p),
        ("key_count", c_size_t),
        ("running", c_uint64),
    )


Write = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)
VisitRange = CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)

# DA_INVALID_INPUT, DA_OVERFLOW, DA_OUT_OF_MEMORY and DA_ASLEEP.
_EXCEPTIONS: dict[int, type[Exception]] = {
    1: ValueError,
    2: ValueError,
    3: OutOfMemoryError,
    10: AsleepError,
}


def _check(status: int, *_call: object) -> None:
    if status != 0:
        raise _last_error(status)


def _last_error(status: int) -> Exception:
    # Making an object can collect garbage, and so call the library again.
    is_temporary, message = library.da_last_error_is_temporary(), library.da_last_error()
    error = _EXCEPTIONS.get(status, Error)(message.decode())
    if isinstance(error, OutOfMemoryError):
        error.is_temporary = bool(is_temporary)
    return error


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
_declare("da_pool_start_recording_with_live", c_void_p)
_declare("da_pool_write_recording", c_void_p, Write, c_void_p)
_declare("da_pool_create_child", c_void_p, POINTER(ChildOptions), POINTER(c_void_p))
_WAKE = (c_void_p, c_void_p, POINTER(c_void_p))
_ADMIT = (POINTER(Prompt), POINTER(c_void_p), c_size_t, c_size_t, POINTER(AdmitOptions))
_declare("da_pool_begin_child", c_void_p, POINTER(ChildOptions), *_WAKE)
_declare("da_prompt_admit", *_ADMIT, POINTER(c_void_p), POINTER(c_void_p))
_declare("da_prompt_begin_admission", *_ADMIT, *_WAKE)
_declare("da_pool_sleep", c_void_p, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
_declare("da_pool_sleep_discarding", c_void_p, POINTER(c_size_t))
_declare("da_pool_is_asleep", c_void_p, POINTER(c_int))
_declare("da_pool_wake", c_void_p, c_uint64)
_declare("da_pool_begin_wake", c_void_p, *_WAKE)
_declare("da_pool_list_awake_pages", c_void_p, VisitRange, c_void_p)
_declare("da_wait_poll", c_void_p, POINTER(c_void_p), POINTER(c_void_p))
_declare("da_wait_destroy", c_void_p)
_declare("da_pool_release_reservation", c_void_p)
_declare("da_pool_reset_peaks", c_void_p)
_declare("da_pool_get_device_memory", c_void_p, POINTER(c_size_t))
_declare("da_pool_get_addresses", c_void_p, POINTER(c_void_p), POINTER(c_size_t))
_declare("da_pool_on_out_of_memory", c_void_p, c_void_p, c_void_p)
_declare("da_pool_register_onnxruntime", c_void_p, c_void_p)
_declare("da_pool_destroy", c_void_p)
_declare("da_kv_cache_create", c_void_p, c_size_t, c_size_t, POINTER(KvOptions), POINTER(c_void_p))
_declare("da_kv_cache_available_blocks", c_void_p, POINTER(c_size_t))
_declare("da_kv_cache_plane", c_void_p, c_size_t, POINTER(c_void_p))
_declare("da_kv_cache_block_stride", c_void_p, POINTER(c_size_t))
_declare("da_kv_cache_block_count", c_void_p, POINTER(c_size_t))
_declare("da_kv_cache_null_block", c_void_p, POINTER(c_uint32))
_declare("da_kv_cache_use_on", c_void_p, c_void_p)
_declare("da_kv_cache_clear_name_space", c_void_p, c_char_p)
_declare("da_kv_cache_clear", c_void_p)
_declare("da_kv_cache_get_stats", c_void_p, POINTER(KvFigures))
_declare("da_kv_cache_destroy", c_void_p)
_declare("da_prompt_lookup", POINTER(Prompt), POINTER(c_void_p), c_size_t, POINTER(c_void_p))
_declare("da_prompt_peek", POINTER(Prompt), POINTER(c_void_p), c_size_t, POINTER(c_size_t))
_declare("da_sequence_len", c_void_p, POINTER(c_size_t))
_declare("da_sequence_start", c_void_p, POINTER(c_size_t))
_declare("da_sequence_left_out", c_void_p, POINTER(c_size_t))
_declare("da_sequence_room", c_void_p, POINTER(c_size_t))
_declare("da_sequence_table", c_void_p, POINTER(POINTER(c_uint32)), POINTER(c_size_t))
_declare("da_sequence_grow_all", POINTER(c_void_p), POINTER(c_size_t), c_size_t)
_declare("da_sequence_fork", c_void_p, POINTER(c_void_p))
_declare("da_sequence_truncate", c_void_p, c_size_t)
_declare("da_sequence_forget_before", c_void_p, c_size_t)
_declare("da_sequence_skip", c_void_p, c_size_t)
_declare("da_sequence_publish", c_void_p, POINTER(c_uint32), c_size_t)
_declare("da_sequence_deduplicate", c_void_p, POINTER(c_size_t))
_declare("da_sequence_move_to", c_void_p, c_void_p)
_declare("da_sequence_token", c_void_p, c_size_t, c_size_t, POINTER(c_void_p))
_declare("da_sequence_token_mut", c_void_p, c_size_t, c_size_t, POINTER(c_void_p))
_declare("da_sequence_destroy", c_void_p)


def version() -> str:
    number = library.da_version()
    return f"{number // 1_000_000}.{number // 1000 % 1000}.{number % 1000}"


def read_size(function: Callable[..., object], handle: c_void_p) -> int:
    """Calls a function that gives one `size_t`."""
    size = c_size_t()
    function(handle, size)
    return size.value


def take_text(text: c_void_p) -> bytes:
    """Copies a text that the library has made, and destroys it."""
    try:
        return ctypes.string_at(text)
    finally:
        library.da_text_destroy(text)
