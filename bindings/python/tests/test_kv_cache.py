"""The KV cache, with its planes as PyTorch's tensors and NumPy's arrays."""

import copy
import doctest
import gc
import weakref
from collections.abc import Callable
from types import ModuleType

import numpy as np
import pytest
import torch

import device_arena
from device_arena import KvCache, Pool, Sequence

MIB = 1 << 20
PROMPT = list(range(100))


def published(cache: KvCache) -> Sequence:
    sequence = cache.lookup(PROMPT)
    sequence.grow(len(PROMPT) - len(sequence))
    sequence.publish(PROMPT)
    return sequence


def test_the_example_in_the_docstring_runs() -> None:
    assert doctest.testmod(device_arena._kv_cache) == (0, 4)


def test_a_second_prompt_reads_what_the_first_wrote() -> None:
    cache = KvCache(Pool(), 2, [48, 32], block_tokens=8)
    keys = torch.from_dlpack(cache.raw_plane(0, torch.bfloat16, (3, 8)))
    values = np.from_dlpack(cache.raw_plane(1, np.float32))
    expected = torch.randn(100, 3, 8).bfloat16()
    with cache.lookup(torch.tensor(PROMPT)) as first:
        first.grow(100)
        for position in range(100):
            keys[first.locate(position)] = expected[position]
        values[first.table()] = 7.0
        first.publish(PROMPT)
    second = cache.lookup(PROMPT)
    assert torch.equal(keys[second.table()].flatten(0, 1), expected[:96])
    assert values[second.table()].tolist() == [[[7.0] * 8] * 8] * 12
    assert (cache.stats().hit_tokens, cache.peek(PROMPT, "other")) == (96, 0)


@pytest.mark.parametrize("library", [torch, np])
def test_a_plane_goes_by_the_positions_of_a_sequence(library: ModuleType) -> None:
    cache = KvCache(Pool(), 2, 24, block_tokens=8)
    keys, first = cache.plane(1, library.float32, (2, 3)), cache.lookup()
    expected = library.arange(600, dtype=library.float32).reshape(100, 2, 3)
    assert keys[first].shape == (0, 2, 3)
    first.grow(100)
    table = first.table()
    keys[first, :13], keys[first, 13:99], keys[first, -1] = (
        expected[:13],
        expected[13:99],
        expected[99],
    )
    assert first.table() == table
    first.publish(PROMPT)
    second = cache.lookup(PROMPT)
    keys[second, 5:20] = 7
    assert keys[first].tolist() == expected.tolist()
    assert keys[second, 19:21].tolist() == [[[7] * 3] * 2, expected[20].tolist()]
    with pytest.raises((RuntimeError, ValueError), match=r"size|shape"):
        keys[first] = expected[:50]
    second.forget_before(40)
    kept = keys[second]
    del first, second
    cache.clear()
    cache._pool.trim()
    assert kept.tolist() == expected[40:96].tolist()


def test_a_plane_can_be_printed_and_copied() -> None:
    keys = KvCache(Pool(), 1, 4).plane(0, torch.float32)
    assert repr(copy.deepcopy(keys)) == "<plane 0 of a KvCache on cpu>"
    assert "View" in repr(vars(keys))
    for convert in (torch.from_dlpack, np.from_dlpack):
        with pytest.raises(BufferError, match="raw_plane"):
            convert(keys)


def test_a_fork_shares_blocks_until_it_writes() -> None:
    cache = KvCache(Pool(), 1, 4)
    plane, first = torch.from_dlpack(cache.raw_plane(0, "int32")), published(cache)
    beam = first.fork()
    plane[beam.locate(5, write=True)] = 8
    assert (plane[first.locate(5)], plane[beam.locate(5)]) == (0, 8)
    assert beam.table()[1:] == first.table()[1:]
    assert cache.null_block not in [None, *first.table()]
    beam.truncate(90)
    beam.forget_before(40)
    assert (len(beam), beam.start, beam.table()) == (90, 40, first.table()[2:6])
    with pytest.raises(ValueError, match="39"):
        beam.locate(39)


def test_growth_is_all_or_nothing() -> None:
    cache = KvCache(Pool(), 1, 4, max_blocks=4)
    first, second = cache.lookup(), cache.lookup()
    with pytest.raises(device_arena.OutOfMemoryError):
        Sequence.grow_all([(first, 16), (second, 49)])
    assert (len(first), first.room(), cache.available_blocks()) == (0, 64, 4)
    Sequence.grow_all([(first, 32), (second, 32)])
    for sequence in (first, second):
        sequence.publish(PROMPT[:32])
    assert (second.deduplicate(), second.table()) == (2, first.table())


def test_tiers_windows_and_moves() -> None:
    near, lower = Pool(limit=MIB), KvCache(Pool(), 2, 64)
    cache, local = KvCache(near, 2, 64, spill_to=lower), KvCache(Pool(), 2, 64, window=20)
    for each in (cache, local):
        published(each)
    KvCache(near, 1, MIB // 16).lookup().grow(16)
    full, windowed = KvCache.lookup_all([cache, local], PROMPT)
    assert (len(full), cache.stats().lower_hit_tokens, windowed.left_out) == (96, 96, 64)
    full.move_to(lower)
    assert (cache.stats().live_blocks, lower.stats().live_blocks) == (0, 6)
    cache.clear("")
    assert KvCache.peek_all([cache, local], PROMPT) == 0


def test_a_tensor_keeps_its_cache_alive_and_no_longer(run_python: Callable[..., str]) -> None:
    cache = KvCache(Pool(), 1, 4, null_block=True)
    block, plane, alive = (
        cache.null_block,
        torch.from_dlpack(cache.raw_plane(0)),
        weakref.ref(cache),
    )
    unused = cache.raw_plane(0).__dlpack__()
    del cache, unused
    gc.collect()
    assert plane[block].sum() == 0
    del plane
    assert alive() is None
    program = """
        import numpy, device_arena
        numpy.kept = numpy.from_dlpack(device_arena.KvCache(device_arena.Pool(), 1, 4).raw_plane(0))
    """
    run_python(program)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda _: KvCache(Pool(), 0, 4), ValueError, "planes is 0"),
        (lambda _: KvCache(Pool(), 2, [4]), ValueError, "1 entries for 2 planes"),
        (lambda it: it.lookup([-1]), ValueError, "token"),
        (lambda it: it.lookup("text"), TypeError, "str"),
        (lambda it: it.lookup().grow(-1), ValueError, "tokens is -1"),
        (lambda it: it.lookup().move_to(None), TypeError, "KvCache"),
        (lambda it: Sequence.grow_all([(it.lookup(), 1)] * 2), ValueError, "."),
        (lambda it: it.plane(2), ValueError, "plane"),
        (lambda it: it.plane(0, "float32", (3,)), ValueError, "does not fit"),
        (lambda it: it.plane(0, "text"), ValueError, "dtype is"),
        (lambda it: it.plane(0)[0, 0], TypeError, "by a sequence"),
        (lambda it: it.plane(0)[it.lookup(), 0], IndexError, "among 0 tokens"),
        (lambda it: it.plane(0)[KvCache(Pool(), 2, 16).lookup()], ValueError, "another cache"),
        (lambda it: copy.copy(it.lookup()), TypeError, "fork"),
    ],
)
def test_bad_arguments_say_why(
    call: Callable[[KvCache], object], error: type[Exception], cause: str
) -> None:
    with pytest.raises(error, match=cause):
        call(KvCache(Pool(), 2, 16))


def test_a_closed_sequence_says_so() -> None:
    with KvCache(Pool(), 1, 4).lookup() as sequence:
        sequence.close()
    with pytest.raises(ValueError, match="closed"):
        sequence.grow(1)
