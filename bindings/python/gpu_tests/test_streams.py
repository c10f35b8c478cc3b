"""Tensors on several streams and GPUs."""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from tensors import MIB, delay, empty, filled, limit_to, values
from torch.cuda import Stream, current_stream, memory_reserved, stream


def test_record_stream_delays_reuse_and_makes_no_stream_wait() -> None:
    x, y, side = filled(1), empty(MIB), Stream()
    with stream(side):
        delay()
        y.copy_(x)
    x.record_stream(side)
    address = x.data_ptr()
    del x
    later = empty(MIB).zero_()
    current_stream().synchronize()
    assert later.data_ptr() != address
    assert not side.query()
    side.synchronize()
    assert values(y) == {1}


def test_record_stream_does_not_make_the_second_stream_wait() -> None:
    x, side = empty(MIB), Stream()
    delay()
    x.record_stream(side)
    del x
    side.synchronize()
    assert not current_stream().query()


def test_a_recorded_block_is_active_until_its_stream_has_passed_it() -> None:
    x, side = empty(32 * MIB), Stream()
    with stream(side):
        delay()
    x.record_stream(side)
    del x
    stats = torch.cuda.memory_stats()
    assert (stats["allocated_bytes.all.current"], stats["active.all.current"]) == (0, 1)
    side.synchronize()
    x = empty(32 * MIB)
    assert (torch.cuda.memory_stats()["active.all.current"], memory_reserved()) == (1, x.nbytes)


def test_at_the_limit_a_request_waits_for_a_recorded_stream() -> None:
    limit_to(40 * MIB)
    x, y, side = filled(1, 32 * MIB), empty(MIB), Stream()
    with stream(side):
        delay()
        y.copy_(x[:MIB])
    x.record_stream(side)
    del x
    empty(32 * MIB).zero_()
    current_stream().synchronize()
    side.synchronize()
    assert values(y) == {1}


def test_memory_that_is_not_the_allocators_may_be_recorded() -> None:
    x = filled(1)
    torch.from_dlpack(x[512:].__dlpack__()).record_stream(Stream())
    empty(0).record_stream(Stream())
    del x
    assert torch.cuda.memory_stats()["active.all.current"] == 0


@contextmanager
def external_stream() -> Iterator[Stream]:
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    torch.cuda.synchronize()
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    yield torch.cuda.ExternalStream(handle.value)
    assert driver.cuStreamDestroy_v2(handle) == 0


def test_an_external_stream_may_be_destroyed_after_its_tensors() -> None:
    limit_to(40 * MIB)
    recorded = empty(MIB)
    with external_stream() as external, stream(external):
        delay()
        empty(32 * MIB).zero_()
        recorded.record_stream(external)
        del recorded
    later = filled(1, 32 * MIB)
    torch.cuda.synchronize()
    assert values(later) == {1}
    del later
    torch.cuda.empty_cache()
    assert memory_reserved() == 0


def test_a_graph_outlives_the_external_stream_that_captured_it() -> None:
    x, first, second = filled(1), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with external_stream() as external, torch.cuda.graph(first, stream=external):
        y = x.clone().clone()
    with torch.cuda.graph(second, pool=first.pool()):
        z = y.clone().clone()
    first.replay()
    second.replay()
    assert values(z) == {1}


@pytest.mark.pool
def test_each_threads_default_stream_is_a_stream_of_its_own() -> None:
    """PyTorch's own allocator takes them all for one."""
    limit_to(34 * MIB)
    per_thread = torch.cuda.ExternalStream(2)

    def clear_late() -> None:
        with stream(per_thread):
            delay()
            empty(32 * MIB).zero_()

    with ThreadPoolExecutor(1) as threads:
        threads.submit(clear_late).result()
        with stream(per_thread):
            later = filled(1, 32 * MIB)
        torch.cuda.synchronize()
    assert values(later) == {1}


@pytest.mark.two_gpus
def test_copies_go_both_ways_between_gpus() -> None:
    x = filled(1)
    there = x.to("cuda:1")
    large = filled(2, 32 * MIB).to("cuda:1").to("cuda:0")
    assert (values(there), values(there.to("cuda:0")), values(large)) == ({1}, {1}, {2})
    assert torch.cuda.memory_allocated(1) == MIB


@pytest.mark.two_gpus
def test_a_stream_of_another_gpu_may_be_recorded() -> None:
    x, y, there = filled(1), filled(0).to("cuda:1"), Stream("cuda:1")
    torch.cuda.synchronize(1)
    with stream(there):
        delay()
    x.record_stream(there)
    del x
    assert (values(filled(2)), values(y)) == ({2}, {0})
    there.synchronize()


@pytest.mark.stand_in
def test_nothing_waits_for_the_gpu_below_the_limit() -> None:
    import stand_in

    x, before = filled(1), stand_in.count("cuCtxSynchronize")
    for _ in range(3):
        with stream(Stream()):
            graph, dropped = torch.cuda.CUDAGraph(), x.clone()
            graph.capture_begin()
            dropped.clone()
            del dropped
            graph.capture_end()
            del graph
        empty(32 * MIB)
    assert stand_in.count("cuCtxSynchronize") == before


@pytest.mark.stand_in
def test_without_peer_access_copies_go_through_the_driver(run_python: Callable[[str], str]) -> None:
    program = """
        import stand_in, torch
        numbers = torch.arange(3).cuda()
        stand_in.set_option("sharing", 0)
        print(numbers.to("cuda:1").cpu().tolist())
    """
    assert run_python(program) == "[0, 1, 2]\n"
