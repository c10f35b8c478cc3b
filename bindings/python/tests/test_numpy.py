"""Stock NumPy on a pool."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import device_arena.numpy
from device_arena import Pool

MIB = 1 << 20


@pytest.fixture
def pool() -> Iterator[Pool]:
    pool = Pool(limit="64MiB")
    device_arena.numpy.use(pool)
    yield pool
    device_arena.numpy.stop_using(pool)


def test_arrays_of_every_thread_are_under_the_limit(pool: Pool) -> None:
    with ThreadPoolExecutor(1) as threads:
        kept = threads.submit(np.ones, 40 * MIB, np.uint8).result()
    assert pool.stats().live_bytes == 40 * MIB
    with pytest.raises(MemoryError):
        kept.copy()
    del kept
    assert not np.zeros(50 * MIB, np.uint8).any()


def test_resized_arrays_keep_their_contents(pool: Pool) -> None:
    array = np.fromiter((it for it in range(100_000)), np.int64)
    array.resize(200_000, refcheck=False)
    with pytest.raises(MemoryError):
        array.resize(100 * MIB, refcheck=False)
    assert array.tolist() == [*range(100_000), *[0] * 100_000]
    array.resize(3, refcheck=False)
    assert (array.tolist(), pool.stats().live_bytes) == ([0, 1, 2], 24)


def test_children_and_labels_apply(pool: Pool) -> None:
    with pool.child(limit=MIB) as request, pool.label("scores"):
        _kept = np.empty(1000)
        with pytest.raises(MemoryError):
            np.empty(MIB)
    assert request.report().startswith('7.8 KiB (8000 bytes) in 1 block: "scores"\n')


def test_each_array_goes_back_where_it_came_from(run_python: Callable[..., str]) -> None:
    program = """
        import numpy as np, device_arena.numpy
        first, second = device_arena.Pool(), device_arena.Pool(limit="1MiB")
        arrays = [np.arange(1000)]
        for pool in (first, second):
            device_arena.numpy.use(pool)
            arrays.append(np.arange(1000))
        arrays[0].resize(1_000_000, refcheck=False)
        device_arena.numpy.stop_using(second)
        arrays.append(np.arange(1_000_000))
        print([int(it[999]) for it in arrays], first.stats().live_bytes, second.stats().live_bytes)
        arrays.clear()
        print(first.stats().held_bytes, second.stats().held_bytes)
        device_arena.numpy.use(first)
        np.kept = np.ones(1000)
    """
    assert run_python(program) == "[999, 999, 999, 999] 8000 8000\n0 0\n"
