"""Admitting requests to a KV cache, and waiting for room on a thread or in asyncio."""

import asyncio
import itertools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

import pytest
import torch

import device_arena.torch
from device_arena import KvCache, OutOfMemoryError, Pool, _interpreter

MIB = 1 << 20
PROMPT = list(range(1000))


def opened() -> tuple[Pool, KvCache]:
    pool = Pool(limit=64 * MIB)
    return pool, KvCache(pool, 8, 512)


def test_a_request_gets_its_prefix_and_room_for_its_tokens_and_tensors() -> None:
    pool, cache = opened()
    device_arena.torch.use(pool)
    request, sequence = cache.admit(PROMPT, 8192, reserve="8MiB")
    with request, sequence:
        rest = pool.child(reserve=pool.available())
        sequence.grow(8192)
        activations = torch.empty(8 * MIB, dtype=torch.uint8)
        assert request.stats().live_bytes == 40 * MIB
        sequence.publish(PROMPT)
        del rest, activations
        for tokens, is_temporary in [(12_000, True), (20_000, False)]:
            with pytest.raises(OutOfMemoryError, match="cannot admit") as refusal:
                cache.admit(PROMPT, tokens, wait="10ms")
            assert refusal.value.is_temporary == is_temporary
    assert (pool.available(), cache.stats().prompt_tokens) == (64 * MIB, 1000)
    assert len(cache.admit(PROMPT, 12_000)[1]) == 992
    with pytest.raises(OutOfMemoryError):
        cache.admit(PROMPT, 2000, under=pool.child(limit=MIB))


def test_mixed_layers_wait_on_a_thread_until_there_is_room() -> None:
    pool, full = opened()
    local, running = KvCache(pool, 8, 512, window=64), full.admit([], 16_000)[1]
    threading.Timer(0.05, running.close).start()
    request, sequences = KvCache.admit_all([full, local], PROMPT, 8000, wait=60)
    for sequence in sequences:
        sequence.grow(1024)
    assert request.stats().live_bytes == 8 * MIB


def test_thousands_of_tasks_wait_in_order_and_those_that_are_cancelled_leave() -> None:
    pool, cache = opened()
    order = []

    async def serve(number: int) -> None:
        _, sequence = await cache.admit_async([], 10_000)
        with sequence:
            order.append(number)
            await asyncio.sleep(0)

    async def main() -> None:
        with await pool.child_async(reserve=32 * MIB):
            tasks = [asyncio.create_task(serve(number)) for number in range(2000)]
            await asyncio.sleep(0)
            assert (cache.lookup().room(), cache.lookup(running=True).room()) == (0, 8192)
            for task in tasks[::2]:
                task.cancel()
        await asyncio.wait_for(asyncio.gather(*tasks[1::2]), 100)
        with pytest.raises(OutOfMemoryError, match="ever"):
            await cache.admit_async([], 20_000)

    descriptors = os.listdir("/proc/self/fd")
    asyncio.run(main())
    assert order == list(range(1, 2000, 2))
    assert (pool.available(), os.listdir("/proc/self/fd")) == (64 * MIB, descriptors)


def interrupted_everywhere(work: Callable[[], object]) -> Iterator[int]:
    """Runs `work` with Ctrl-C at its first call, then at its second, until it gets through."""

    def interrupt(frame: FrameType, event: str, function: object) -> None:
        nonlocal left
        # Python ignores an exception in a finalizer, a generator's clean-up or a weak callback.
        names = {it.f_code.co_name for it, _ in traceback.walk_stack(frame)}
        is_ignored = names & {"__del__", "<genexpr>", "remove"}
        # It runs no handler between `__enter__` and the block.
        is_ignored |= {getattr(function, "__name__", None)} & {"finishing", "__enter__"}
        if event in ("call", "c_return") and not is_ignored and (left := left - 1) == 0:
            raise KeyboardInterrupt

    for calls in itertools.count(1):
        left, served = calls, None
        try:
            sys.setprofile(interrupt)
            served = [work()]
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if served:
            break
        yield calls
    assert calls > 10


@pytest.mark.parametrize("wait", [0, 1])
@pytest.mark.parametrize("is_admission", [False, True])
def test_ctrl_c_at_any_call_loses_no_room(is_admission: bool, wait: int) -> None:
    pool, cache = opened()

    def ask() -> object:
        if is_admission:
            return cache.admit([], 8192, reserve=8 * MIB, wait=wait)
        return pool.child(reserve=40 * MIB, wait=wait)

    for calls in interrupted_everywhere(ask):
        assert pool.available() == 64 * MIB, calls


def test_ctrl_c_at_either_end_of_a_block_ends_it_and_no_other() -> None:
    pool, kept = opened()[0], []

    def serve() -> None:
        # The end of the block has to free the room, and not that of the child.
        kept[len(kept) :] = [pool.child(reserve=40 * MIB)]
        with kept[-1]:
            pass

    def enter_again() -> None:
        with pool:
            pass

    with pool:
        for work in serve, enter_again:
            for calls in interrupted_everywhere(work):
                assert pool.available() == 64 * MIB, calls
                assert [it.pool for it in _interpreter.open_scopes()] == [pool], calls


def test_ctrl_c_around_a_wrapped_call_loses_no_room() -> None:
    pool = opened()[0]

    def serve() -> None:
        with pool.child(reserve=40 * MIB) as request:
            later = request.wrap(int)
        later()

    for calls in interrupted_everywhere(serve):
        assert (pool.available(), _interpreter.open_scopes()) == (64 * MIB, []), calls


def test_ctrl_c_ends_a_wait_and_leaves_the_line() -> None:
    pool, cache = opened()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pool.child(reserve=32 * MIB):
        for wait in (
            lambda: pool.child(reserve=64 * MIB, wait=float("inf")),
            lambda: cache.admit([], 16_000, wait=float("inf")),
        ):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
            pool.child(reserve=MIB)
    signal.signal(signal.SIGINT, before)


def test_the_tasks_that_wait_are_not_in_line_in_a_forked_child() -> None:
    pool, cache = opened()

    async def main() -> int:
        with pool.child(reserve=32 * MIB):
            task = asyncio.create_task(cache.admit_async([], 16_000))
            await asyncio.sleep(0)
            if not (child := os.fork()):
                try:
                    pool.child(reserve=MIB)
                    os._exit(0)
                finally:
                    os._exit(1)
        await task
        return os.waitpid(child, 0)[1]

    assert asyncio.run(main()) == 0
