"""`torch.cuda.MemPool`."""

import subprocess
from pathlib import Path

import pytest
import torch
from tensors import MIB, empty, filled, limit_to, values
from torch.cuda import MemPool, memory_reserved, use_mem_pool

DRIVERS_ALLOCATOR = """
#include <stddef.h>
int cudaMalloc(void **, size_t), cudaFree(void *), cudaGetLastError(void);
void *take(size_t size, int gpu, void *stream) {
    void *it;
    return cudaMalloc(&it, size) ? (cudaGetLastError(), NULL) : it;
}
void give(void *it, size_t size, int gpu, void *stream) { cudaFree(it); }
"""


def test_a_mem_pool_keeps_its_memory_to_itself_until_it_goes() -> None:
    private = MemPool()
    with use_mem_pool(private):
        assert private.use_count() == 2
        address = empty(32 * MIB).data_ptr()
    outside = empty(32 * MIB)
    with use_mem_pool(private):
        assert empty(32 * MIB).data_ptr() == address != outside.data_ptr()
    [segment] = private.snapshot()
    assert (segment["address"], segment["segment_pool_id"]) == (address, private.id)
    assert private.use_count() == 1
    del private
    assert memory_reserved() == 32 * MIB


@pytest.mark.pool
def test_a_mem_pool_that_no_graph_uses_gives_its_free_pages_back() -> None:
    limit_to(40 * MIB)
    private = MemPool()
    with use_mem_pool(private):
        empty(30 * MIB)
    empty(32 * MIB)
    with use_mem_pool(private):
        empty(34 * MIB)
    torch.cuda.empty_cache()
    assert memory_reserved() == 0


def test_a_mem_pool_that_is_used_within_a_capture_keeps_its_pages() -> None:
    x, private, graph = filled(1, 32 * MIB), MemPool(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), use_mem_pool(private):
        x.copy_(x.clone())
    torch.cuda.empty_cache()
    graph.replay()
    assert values(x) == {1}
    # PyTorch 2.11 also has a page with the state of its generator.
    assert 64 * MIB <= memory_reserved() <= 66 * MIB


def test_dropping_a_mem_pool_leaves_other_memory_warm() -> None:
    empty(64 * MIB)
    private = MemPool()
    with use_mem_pool(private):
        empty(32 * MIB)
    del private
    assert memory_reserved() == 64 * MIB


def test_a_mem_pool_may_serve_others_as_a_last_resort() -> None:
    limit_to(40 * MIB)
    private = MemPool(use_on_oom=True)
    with use_mem_pool(private):
        address = empty(32 * MIB).data_ptr()
    assert empty(32 * MIB).data_ptr() == address


def test_a_graph_may_use_a_mem_pool() -> None:
    x, private, graph = filled(1), MemPool(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=private.id):
        y = x.clone()
    graph.replay()
    assert values(y) == {1}
    assert sum(segment["allocated_size"] for segment in private.snapshot()) == MIB


@pytest.fixture
def allocator(tmp_path: Path) -> torch.cuda.CUDAPluggableAllocator:
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "allocator.so"]
    subprocess.run(command, input=DRIVERS_ALLOCATOR, text=True, check=True)
    return torch.cuda.CUDAPluggableAllocator(str(tmp_path / "allocator.so"), "take", "give")


def test_a_mem_pool_may_have_an_allocator_of_its_own(
    allocator: torch.cuda.CUDAPluggableAllocator,
) -> None:
    private = MemPool(allocator.allocator())
    with use_mem_pool(private):
        x = filled(1, 32 * MIB)
    x.record_stream(torch.cuda.Stream())
    [segment] = private.snapshot()
    assert (segment["address"], segment["is_expandable"]) == (x.data_ptr(), False)
    assert values(x.clone()) == {1}
    del x, private
    torch.cuda.empty_cache()
    assert torch.cuda.memory_snapshot() == []


def test_an_allocator_of_its_own_hears_of_a_capture(
    allocator: torch.cuda.CUDAPluggableAllocator,
) -> None:
    private, x = MemPool(allocator.allocator()), filled(1)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        with use_mem_pool(private):
            middle = x.clone()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = middle.clone()
        middle.record_stream(side)
        del middle
        torch.cuda.current_stream().wait_stream(side)
        with use_mem_pool(private):
            last = x.clone()
    graph.replay()
    assert values(y) == values(last) == {1}
    del graph, last, private


@pytest.mark.pool
@pytest.mark.stand_in
def test_an_allocator_of_its_own_can_have_the_pools_free_pages(
    allocator: torch.cuda.CUDAPluggableAllocator,
) -> None:
    import stand_in

    private, total = MemPool(allocator.allocator()), torch.cuda.mem_get_info()[1]
    stand_in.set_option("memory", stand_in.count("bytes") + 64 * MIB)
    try:
        empty(48 * MIB)
        with use_mem_pool(private):
            empty(40 * MIB)
    finally:
        stand_in.set_option("memory", total)
    del private
