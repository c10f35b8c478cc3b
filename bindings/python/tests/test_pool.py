"""The pool by itself."""

import copy
import ctypes
import datetime
import doctest
import importlib.metadata
import re
import time
from collections.abc import Callable
from pathlib import Path

import pytest

import device_arena
from device_arena import Pool
from device_arena._library import library

MIB = 1 << 20


def alloc(pool: Pool, size: int) -> ctypes.c_void_p:
    block, sizes = ctypes.c_void_p(), (ctypes.c_size_t(size), ctypes.c_size_t(0))
    assert library.da_pool_alloc(pool._handle, *sizes, ctypes.byref(block)) == 0
    return block


def free(pool: Pool, block: ctypes.c_void_p) -> None:
    assert library.da_pool_free(pool._handle, block) == 0


def test_neither_engine_is_imported_until_asked(run_python: Callable[..., str]) -> None:
    program = "import sys, device_arena; print({'torch', 'onnxruntime'} & set(sys.modules))"
    assert run_python(program) == "set()\n"


def test_the_library_has_the_version_of_the_package() -> None:
    assert device_arena.__version__ == importlib.metadata.version("device-arena")


def test_the_example_in_the_docstring_runs() -> None:
    assert doctest.testmod(device_arena._pool) == (0, 2)


def test_the_limit_moves_and_memory_goes_back() -> None:
    pool = Pool(limit="64 MiB")
    alloc(pool, 8 * MIB)
    free(pool, alloc(pool, 48 * MIB))
    pool.set_limit(16 * MIB)
    assert (pool.stats().held_bytes, pool.available()) == (16 * MIB, 8 * MIB)
    with pytest.raises(device_arena.OutOfMemoryError, match="cannot lower"):
        pool.set_limit("4MiB")
    assert repr(pool) == "Pool('cpu', limit=16777216)"
    pool.trim(keep="12MiB")
    assert pool.stats().held_bytes == 12 * MIB
    pool.set_limit(None)
    pool.trim()
    assert pool.limit is None
    assert pool.stats() == device_arena.Stats(
        8 * MIB, 56 * MIB, 8 * MIB, 56 * MIB, 56 * MIB, live_blocks=1, allocations=2, failures=0
    )
    assert pool.report() == "8.0 MiB (8388608 bytes) in 1 block: no label\n"


def test_a_limit_can_be_a_float_or_a_share() -> None:
    pool = Pool(limit=4e9)
    assert pool.limit == 4_000_000_000
    machine = int(re.search(r"MemTotal: +(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
    pool.set_limit("100%")
    assert 100 * MIB < pool.limit <= machine
    assert Pool(limit="12.5 %").limit == pool.child(limit="12.5%").limit == pool.limit // 8


def test_the_wheel_is_for_manylinux() -> None:
    assert "Tag: py3-none-manylinux_2_" in importlib.metadata.distribution(
        "device-arena"
    ).read_text("WHEEL")


def test_a_recording_that_cannot_be_written_says_why() -> None:
    pool = Pool()
    with pytest.raises(OSError, match="No space"), pool.record("/dev/full"):
        [free(pool, alloc(pool, 1)) for _ in range(20_000)]


def test_a_recording_that_was_cut_short_is_written_and_is_an_error(tmp_path: Path) -> None:
    pool, path = Pool(), tmp_path / "trace.csv"

    def record() -> None:
        with pool.record(path):
            for _ in range(4_000_001):
                free(pool, alloc(pool, 1))

    with pytest.raises(device_arena.Error, match=r"trace\.csv: the recording stopped after"):
        record()
    assert path.read_bytes().count(b"\n") == 1 + 4_000_000


@pytest.mark.parametrize("idle", [0.01, "10ms", datetime.timedelta(milliseconds=10)])
def test_idle_pages_go_back(idle: float | str | datetime.timedelta) -> None:
    pool = Pool(trim_after=idle)
    free(pool, alloc(pool, 8 * MIB))
    deadline = time.monotonic() + 30
    while pool.stats().held_bytes > 0:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_pool_that_nothing_refers_to_is_destroyed() -> None:
    def addresses() -> int:
        return int(Path("/proc/self/statm").read_text().split()[0])

    before, pool = addresses(), Pool(capacity="64GiB")
    claimed = addresses() - before
    del pool
    assert addresses() - before < claimed / 2


def test_a_recording_survives_an_exception_and_a_second_attempt(tmp_path: Path) -> None:
    pool, path = Pool(), tmp_path / "träce.csv"
    with pytest.raises(FileNotFoundError), pool.record(tmp_path / "missing" / "trace.csv"):
        pytest.fail("the block ran")

    def record_twice() -> None:
        with pool.record(path):
            free(pool, alloc(pool, 4096))
            with pool.record(tmp_path / "second.csv"):
                pytest.fail("the block ran")

    with pytest.raises(device_arena.Error, match="already"):
        record_twice()
    assert path.read_text() == "id,lower,upper,size\n0,0,1,4096\n"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"limit": "lots"}, ValueError, "not a size"),
        ({"limit": "1\0GiB"}, ValueError, "null character"),
        ({"limit": -1}, ValueError, "limit is -1"),
        ({"limit": 2**64}, ValueError, "not a number of bytes"),
        ({"limit": "0MiB"}, ValueError, "cannot be 0"),
        ({"limit": 1.5}, TypeError, "float"),
        ({"limit": True}, TypeError, "limit is the bool True"),
        ({"limit": "101%"}, ValueError, "limit is '101%'"),
        ({"capacity": "50%"}, ValueError, "capacity: .* not a size"),
        ({"trim_after": "soon"}, ValueError, "trim_after is 'soon'"),
        ({"trim_after": True}, TypeError, "trim_after is True"),
        ({"device": "4GiB"}, ValueError, "device is '4gib'.* 'pinned:N'; a size goes in limit="),
        ({"trim_after": 0}, ValueError, "positive"),
        ({"trim_after": float("nan")}, ValueError, "positive"),
        ({"device": "tpu"}, ValueError, "tpu"),
        ({"device": 4096}, ValueError, "not a device"),
        ({"device": "opencl:0"}, device_arena.Error, "addresses"),
    ],
)
def test_bad_arguments_say_why(
    arguments: dict[str, object], error: type[Exception], cause: str
) -> None:
    with pytest.raises(error, match=cause):
        Pool(**arguments)


def test_a_pool_cannot_be_copied() -> None:
    with pytest.raises(TypeError, match="each process"):
        copy.copy(Pool())
