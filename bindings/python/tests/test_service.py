"""Child pools, labels and refusals, as a service's threads and tasks meet them."""

import asyncio
import contextlib
import contextvars
import copy
import csv
import gc
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch

import device_arena.torch
from device_arena import Pool, _garbage

MIB = 1 << 20
REQUEST = contextvars.ContextVar[int]("request")


def mib(count: int) -> torch.Tensor:
    return torch.empty(count * MIB, dtype=torch.uint8)


@pytest.fixture
def pool() -> Iterator[Pool]:
    pool = Pool(limit="64MiB")
    device_arena.torch.use(pool)
    yield pool
    device_arena.torch.stop_using(pool)


def test_a_child_serves_its_own_thread_and_its_tensors_outlive_it(pool: Pool) -> None:
    with pool.child(limit="8MiB", reserve="8MiB") as request, ThreadPoolExecutor(1) as threads:
        kept, other = mib(2).fill_(1), threads.submit(mib, 16).result()
        with pytest.raises(torch.OutOfMemoryError, match="child pool's limit is 8"):
            mib(7)
        with request.child() as inner:
            copied = copy.deepcopy(kept)
        with pool:
            outside = mib(9)
        assert pool.available() == (64 - 8 - 16 - 9) * MIB
    assert (inner.stats().live_bytes, request.stats().live_bytes) == (2 * MIB, 4 * MIB)
    del other, outside, copied
    assert pool.available() > 56 * MIB
    del request, inner
    gc.collect()
    assert (kept + mib(2).zero_()).count_nonzero() == 2 * MIB


def test_a_child_of_another_family_serves_nothing(pool: Pool) -> None:
    with Pool().child() as stranger:
        kept = mib(1)
    assert (stranger.stats().allocations, pool.stats().live_bytes) == (0, kept.nbytes)


def test_requests_that_each_fit_alone_take_turns(pool: Pool) -> None:
    def serve(_: int) -> int:
        with pool.child(reserve="40MiB", wait="60s") as request:
            first = mib(20)
            time.sleep(0.01)
            assert len(mib(20)) == len(first)
            del first
        return request.stats().live_peak

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(serve, range(12))) == [40 * MIB] * 12
    with pool.child(reserve="40MiB"), pytest.raises(device_arena.OutOfMemoryError, match="reserve"):
        pool.child(reserve="40MiB", wait=0.01)


def test_each_asyncio_task_has_its_own_child_and_label(pool: Pool) -> None:
    async def serve(size: int) -> tuple[int, list[torch.Tensor]]:
        request = await asyncio.to_thread(pool.child, reserve="16MiB", wait=60)
        with request, pool.label(f"task {size}"):
            tensors = []
            for _ in range(2):
                tensors.append(mib(size))
                await asyncio.sleep(0)
                tensors.append(await asyncio.to_thread(mib, size))
        return request.stats().live_bytes // MIB, tensors

    async def bystander() -> list[torch.Tensor]:
        return [await asyncio.sleep(0.001, mib(1)) for _ in range(5)]

    async def main() -> list[object]:
        return await asyncio.gather(bystander(), *map(serve, (2, 3, 4)))

    _kept, *served = asyncio.run(main())
    assert [live for live, _ in served] == [8, 12, 16]
    labels = re.findall(r"in (\d) blocks: (.*)", pool.report())
    assert labels == [("4", '"task 4"'), ("4", '"task 3"'), ("4", '"task 2"'), ("5", "no label")]


def test_a_future_does_not_keep_a_refused_requests_tensors(pool: Pool) -> None:
    def serve(size: int) -> int:
        first = mib(40)
        return len(first) + len(mib(size))

    with ThreadPoolExecutor(1) as threads:
        futures = [threads.submit(serve, size) for size in (40, 1, 40, 2)]
        wait(futures)
    assert isinstance(futures[0].exception(), torch.OutOfMemoryError)
    assert [futures[1].result(), futures[3].result()] == [41 * MIB, 42 * MIB]


def test_a_task_does_not_keep_a_refused_requests_tensors(pool: Pool) -> None:
    async def serve(size: int) -> int:
        first = {"tensors": [mib(40)]}
        return len(first) + len(mib(size))

    async def main() -> list[object]:
        return await asyncio.gather(*map(serve, (40, 1)), return_exceptions=True)

    refused, served = asyncio.run(main())
    assert (type(refused), served) == (torch.OutOfMemoryError, MIB + 1)


def test_a_refusal_leaves_no_garbage_of_its_own(pool: Pool) -> None:
    def serve() -> None:
        _first = mib(40)
        mib(40)

    with contextlib.suppress(torch.OutOfMemoryError):
        serve()
    assert pool.stats().live_bytes == 0


def test_stored_exceptions_keep_their_variables(pool: Pool) -> None:
    def serve(batch: torch.Tensor, name: str) -> None:
        mib(40)

    _kept = mib(30)
    with pytest.raises(torch.OutOfMemoryError) as stored:
        serve(mib(20), "stored")
    with ThreadPoolExecutor(1) as threads:
        future = threads.submit(serve, mib(1), "future")
    with pytest.raises(torch.OutOfMemoryError):
        mib(30)
    for error in (stored.value, future.exception()):
        *_, (frame, _), _ = traceback.walk_tb(error.__traceback__)
        assert isinstance(frame.f_locals["batch"], torch.Tensor)
        assert frame.f_locals["name"] in ("stored", "future")


def test_those_in_line_get_the_room_of_a_request_that_is_refused(pool: Pool) -> None:
    def serve(size: int) -> int:
        with pool.child(reserve="41MiB", wait=60):
            first = mib(40)
            time.sleep(0.05)
            return len(first) + len(mib(size))

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(2) as others:
        futures = [first.submit(serve, 40), others.submit(serve, 1), others.submit(serve, 1)]
        assert isinstance(futures[0].exception(), torch.OutOfMemoryError)
        assert [it.result(timeout=30) for it in futures[1:]] == [41 * MIB] * 2


@pytest.mark.parametrize(
    "reserve",
    [
        lambda pool: pool.child(reserve="40MiB"),
        lambda pool: pool.child(reserve="40MiB", wait=60),
        lambda pool: asyncio.run(asyncio.wait_for(pool.child_async(reserve="40MiB"), 60)),
    ],
)
def test_a_reservation_gets_the_room_of_a_cycle(pool: Pool, reserve: Callable[..., Pool]) -> None:
    cycle = [mib(40)]
    cycle.append(cycle)
    gc.collect()
    del cycle
    assert reserve(pool).available() == 64 * MIB


def test_queueing_collects_no_garbage(pool: Pool, monkeypatch: pytest.MonkeyPatch) -> None:
    def serve(_: int) -> None:
        with pool.child(reserve="40MiB", wait=60):
            time.sleep(0.02)

    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(None))
    with ThreadPoolExecutor(9) as threads:
        list(threads.map(serve, range(9)))
    assert not collections


@pytest.mark.parametrize("frames", [0, 2])
def test_a_refusal_does_not_deadlock_with_seeding(
    run_python: Callable[..., str], frames: int
) -> None:
    program = f"""
        import contextlib, faulthandler, gc, threading, time, torch, device_arena.torch
        pool = device_arena.Pool(limit="64MiB", stack_frames={frames})
        device_arena.torch.use(pool)
        pool.on_out_of_memory(lambda _: False)
        weights, own, end = torch.rand(1 << 20), torch.Generator(), time.monotonic() + 1.5
        gc.freeze(), faulthandler.dump_traceback_later(60, exit=True)

        def seed():
            while time.monotonic() < end:
                torch.manual_seed(1), own.get_state(), time.sleep(0.0002)

        threading.Thread(target=seed).start()
        while time.monotonic() < end:
            for generator in (None, own):
                with contextlib.suppress(torch.OutOfMemoryError), pool.child(limit="2MiB"):
                    torch.multinomial(weights, 4, replacement=True, generator=generator)
        assert pool.stats().failures > 0
    """
    run_python(program)


def test_ctrl_c_during_a_refusal_is_not_lost(pool: Pool) -> None:
    def refuse_and_go_on() -> None:
        with contextlib.suppress(torch.OutOfMemoryError):
            mib(100)
        time.sleep(5)

    pool.on_out_of_memory(lambda _: os.kill(os.getpid(), signal.SIGINT) or time.sleep(0.01))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        refuse_and_go_on()
    signal.signal(signal.SIGINT, before)


def test_a_task_that_has_caught_a_refusal_goes_on(pool: Pool) -> None:
    def steps() -> Iterator[str]:
        try:
            mib(100)
        except torch.OutOfMemoryError:
            yield "refused"
        yield "went on"

    suspended, _kept = steps(), mib(40)
    next(suspended)
    with pytest.raises(torch.OutOfMemoryError):
        mib(40)
    assert list(suspended) == ["went on"]


def test_cycles_are_collected_before_a_child_refuses(pool: Pool) -> None:
    with pool.child(limit="8MiB") as request:
        for _ in range(3):
            cycle = [mib(6)]
            cycle.append(cycle)
            del cycle
    assert request.stats().failures == 0


def test_a_refusal_does_not_disturb_a_tuple_that_another_thread_fills(pool: Pool) -> None:
    done, _kept = threading.Event(), mib(40)
    sys.addaudithook(lambda *_: None)  # As libraries do. It cannot be removed.

    def fill_tuples() -> None:
        while not done.is_set():
            assert len(tuple(it for it in range(300))) == 300

    with ThreadPoolExecutor(1) as threads:
        bystander = threads.submit(fill_tuples)
        try:
            for _ in range(4):
                with pytest.raises(torch.OutOfMemoryError):
                    mib(40)
        finally:
            done.set()
    bystander.result()


def test_a_child_outlasts_the_allocation_that_collects_its_generator(
    pool: Pool, monkeypatch: pytest.MonkeyPatch
) -> None:
    def stream() -> Iterator[None]:
        with pool.child(limit="8MiB"), pool.label(" ".join(["a stream"] * 3)):
            _kept = mib(6)
            yield

    gc.collect()
    # The collector leaves the blocks in another context, and pytest would keep that error.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    cycle: list[object] = [stream()]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    _made, _later = mib(6), mib(20)
    assert 'in 1 block: "a stream a stream a stream"' in pool.report()


def test_the_hook_can_make_room(pool: Pool, capsys: pytest.CaptureFixture[str]) -> None:
    kept, calls = [mib(30), mib(30)], []

    def drop_one(error: device_arena.OutOfMemoryError) -> bool:
        calls.append((REQUEST.get(None), "cannot allocate" in str(error)))
        time.sleep(0.25)
        return kept.pop() is not None

    pool.on_out_of_memory(drop_one)
    REQUEST.set(7)
    large = mib(50)
    assert calls == [(7, True)] * 2
    with pytest.raises(torch.OutOfMemoryError):
        large.clone()
    assert "pop from empty list" in capsys.readouterr().err
    pool.on_out_of_memory(None)
    with pytest.raises(torch.OutOfMemoryError):
        large.clone()
    assert len(calls) == 3


def test_stacks_name_the_line_that_made_each_tensor() -> None:
    pool = Pool(stack_frames=2)
    device_arena.torch.use(pool)
    with pool.label('a "name"'):
        _first, line = mib(2), sys._getframe().f_lineno
    _second = mib(1)
    first, second, _ = pool.report().splitlines()
    assert re.search(
        rf'"a \\"name\\" at \S+:\d+ mib < \S+test_service.py:{line} test_st\w+"$', first
    )
    assert f"test_service.py:{line + 1} " in second


def test_the_report_says_what_is_outside(pool: Pool) -> None:
    def heap() -> float:
        return float(re.search(r"outside the pools: (\S+) MiB of heap", pool.report())[1])

    before, _inside = heap(), mib(60).zero_()
    assert heap() == pytest.approx(before, abs=10)
    _outside = b"x" * (100 * MIB)
    assert heap() == pytest.approx(before + 100, abs=10)


def test_the_report_names_weights_and_free_heap(run_python: Callable[..., str]) -> None:
    program = """
        import ctypes, gc, re, torch
        early = torch.nn.Sequential(torch.nn.Linear(1024, 512))
        import device_arena.torch
        pool = device_arena.Pool()
        device_arena.torch.use(pool)
        assert "2.0 MiB of Sequential (0.weight and 1 more)" in pool.report()
        late = torch.nn.Linear(1, 1)
        late.weight.data = torch.frombuffer(bytearray(1 << 20), dtype=torch.float32)
        device_arena.torch.adopt(early)
        gc.freeze()
        assert pool.report().endswith("moves them in: 1.0 MiB of Linear (weight).\\n")

        def free():
            return int((re.findall(r"About (\\d+) MiB", pool.report()) or [0])[0])

        pieces = [b"x" * (50_000 + it % 2) for it in range(2000)]
        pieces = pieces[::-20]
        assert 80 < free() < 120
        ctypes.CDLL(None).malloc_trim(0)
        assert free() < 10
    """
    run_python(program)


def test_a_recording_can_start_with_what_is_live(pool: Pool, tmp_path: Path) -> None:
    with pool.label("weights"):
        _weights = mib(3)
    with pool.child() as request:
        early = mib(2)
    sequence = device_arena.KvCache(pool, 1, 16).lookup()
    sequence.grow(16)
    with (
        request.record(tmp_path / "child.csv", live=True),
        pool.record(tmp_path / "all.csv", live=True),
    ):
        del early
        _late = mib(1)

    def ends(name: str) -> dict[int, tuple[str, str]]:
        rows = csv.DictReader((tmp_path / name).read_text().splitlines())
        return {int(row["size"]): (row["id"][2:], row["upper"]) for row in rows}

    assert ends("child.csv") == {2 * MIB: ("", "1")}
    assert ends("all.csv") == {
        **{3 * MIB: ("weights", "5"), 256: ("already live", "5")},
        **{2 * MIB: ("", "3"), MIB: ("", "5")},
    }
    command = Path(sys.executable).with_name("device-arena")
    subprocess.run([command, "replay", tmp_path / "all.csv", "--verify"], check=True)


def test_a_replaced_pool_gives_its_pages_back(pool: Pool) -> None:
    kept, second = mib(8), Pool()
    mib(40)
    device_arena.torch.use(second)
    assert pool.stats().held_bytes == 8 * MIB
    del kept
    assert pool.stats().held_bytes == 0
    device_arena.torch.use(pool)


def test_use_can_be_undone(run_python: Callable[..., str]) -> None:
    program = """
        import copy, pytest, torch, device_arena.torch
        pool, before = device_arena.Pool(limit="8MiB"), dict(vars(torch.UntypedStorage))
        for _ in range(2):
            device_arena.torch.use(pool)
            kept = [torch.ones(1000), torch.ones(100, 100).to_mkldnn()]
            assert pool.stats().live_blocks == 2
            device_arena.torch.stop_using(pool)
            assert vars(torch.UntypedStorage) == before
            large = copy.deepcopy(torch.ones(10_000_000)), torch.ones(9, 9).to_mkldnn()
            assert kept[0].resize_(10_000_000)[:1000].sum() == 1000
            del kept
            assert pool.stats().held_bytes == 0
        with pytest.raises(ValueError, match="not using"):
            device_arena.torch.stop_using(pool)
        with pytest.raises(device_arena.Error, match="no pool"):
            device_arena.torch.adopt(torch.nn.Linear(1, 1))
    """
    run_python(program)


def test_looking_for_failed_futures_keeps_no_object_alive() -> None:
    tensor = torch.empty(1)
    alive = weakref.ref(tensor)
    gc.collect()
    _garbage.instances_of(Future)
    del tensor
    assert alive() is None
