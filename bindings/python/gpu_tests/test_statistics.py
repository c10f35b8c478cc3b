"""Statistics, limits, refusals and snapshots."""

import ctypes
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tensors import MIB, empty, filled, limit_to, values
from torch.autograd import profiler_legacy
from torch.cuda import _memory_viz, memory, memory_allocated, memory_reserved, memory_stats


def test_tensors_are_counted_by_size() -> None:
    kept = [empty(1), empty(1000), empty(32 * MIB), empty(0)]
    empty(MIB)
    stats = memory_stats()
    assert stats["allocated_bytes.small_pool.current"] == 512 + 1024
    assert stats["requested_bytes.all.current"] == sum(tensor.nbytes for tensor in kept)
    assert [stats[f"allocation.all.{it}"] for it in ("current", "peak", "freed")] == [3, 4, 1]
    assert stats["active_bytes.large_pool.current"] == 32 * MIB
    assert memory_allocated() == torch.accelerator.memory_allocated() == 32 * MIB + 1536
    assert torch.cuda.max_memory_allocated() == memory_allocated() + MIB
    assert "Allocated memory      |  32769 KiB" in torch.cuda.memory_summary()


def test_peaks_and_sums_are_reset_apart() -> None:
    empty(32 * MIB)
    torch.cuda.empty_cache()
    names = ["allocated_bytes.all.peak", "reserved_bytes.all.peak", "reserved_bytes.all.freed"]
    assert [memory_stats()[name] for name in names] == [32 * MIB] * 3
    torch.cuda.reset_peak_memory_stats()
    assert [memory_stats()[name] for name in names] == [0, 0, 32 * MIB]
    torch.cuda.reset_accumulated_memory_stats()
    assert [memory_stats()[name] for name in names] == [0, 0, 0]


@pytest.mark.stand_in
def test_empty_cache_gives_the_driver_its_memory_back() -> None:
    kept = empty(32 * MIB)
    free = torch.cuda.mem_get_info()[0]
    empty(64 * MIB)
    assert (torch.cuda.mem_get_info()[0], memory_reserved()) == (free - 64 * MIB, 96 * MIB)
    torch.cuda.empty_cache()
    assert (torch.cuda.mem_get_info()[0], memory_reserved()) == (free, kept.nbytes)


def test_a_fraction_is_a_limit_even_below_what_is_in_use() -> None:
    kept = empty(64 * MIB)
    torch.cuda.set_per_process_memory_fraction(0.0001)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.0001)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\."):
        empty(32 * MIB)
    del kept
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        empty(32 * MIB)
    assert memory_stats()["num_ooms"] == 2
    torch.cuda.set_per_process_memory_fraction(1.0)
    empty(128 * MIB)


@pytest.mark.pool
def test_a_fraction_never_lifts_the_pools_own_limit(pool: object) -> None:
    pool.set_limit("64MiB")
    limits = []
    for size in (128 * MIB, 32 * MIB):
        limit_to(size)
        limits.append(pool.limit // MIB)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert [*limits, pool.limit // MIB] == [64, 32, 64]
    pool.set_limit(None)


def test_more_than_the_gpu_has_is_refused_and_observed() -> None:
    heard = []
    torch._C._cuda_attach_out_of_memory_observer(lambda gpu, size, *_: heard.append((gpu, size)))
    with pytest.raises(torch.OutOfMemoryError, match=r" out of memory\."):
        empty(1 << 40)
    assert heard == [(0, 1 << 40)]
    assert values(filled(1)) == {1}


def test_cudnn_is_offered_a_workspace_that_can_be_had(tmp_path: Path) -> None:
    """`cudnn.benchmark` asks through a method that Python cannot reach."""
    from torch.utils.cpp_extension import include_paths, library_paths

    packages = Path(torch.__file__).parents[1]
    source = """
        #include <c10/cuda/CUDACachingAllocator.h>
        extern "C" void ask(size_t *size) { c10::cuda::CUDACachingAllocator::cacheInfo(0, size); }
    """
    folders = [*packages.glob("nvidia/*/include"), packages / "triton/backends/nvidia/include"]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "ask.so"]
    command += [f"-I{folder}" for folder in [*include_paths(), *folders]]
    subprocess.run(
        [*command, f"-L{library_paths()[0]}", "-lc10_cuda"], input=source, text=True, check=True
    )
    empty(MIB)
    size = ctypes.c_size_t()
    ctypes.CDLL(str(tmp_path / "ask.so")).ask(ctypes.byref(size))
    assert size.value == pytest.approx(torch.cuda.mem_get_info()[0], rel=0.01)


def test_raw_blocks_are_counted_and_a_wrong_free_is_an_error() -> None:
    address = torch.cuda.caching_allocator_alloc(1000, stream=torch.cuda.Stream())
    assert memory_allocated() == 1024
    torch.cuda.caching_allocator_delete(address)
    for wrong in (address, 4096):
        with pytest.raises(RuntimeError, match="invalid device pointer"):
            torch.cuda.caching_allocator_delete(wrong)
    assert memory_allocated() == 0


def test_threads_leave_the_figures_exact() -> None:
    def work(number: int) -> set[int]:
        with torch.cuda.stream(torch.cuda.Stream()):
            x = filled(number, 10_000 + 50_000 * number)
            for _ in range(50):
                x = x.clone()
            return values(x)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(16))) == [{number} for number in range(16)]
    assert (memory_allocated(), memory_stats()["allocation.all.freed"]) == (0, 16 * 51)


def test_a_snapshot_accounts_for_every_byte() -> None:
    kept = [empty(size) for size in (1, 1000, 3 * MIB, 32 * MIB, 700)]
    del kept[1]
    segments, found = torch.cuda.memory_snapshot(), {}
    for segment in segments:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                found[block["address"]] = block["requested_size"]
    assert found == {tensor.data_ptr(): tensor.nbytes for tensor in kept}
    assert sum(segment["total_size"] for segment in segments) == memory_reserved()
    assert sum(segment["allocated_size"] for segment in segments) == memory_allocated()


def test_the_history_has_each_tensor_with_its_frames_and_opens_in_the_viewer(
    tmp_path: Path,
) -> None:
    def makes_a_tensor() -> torch.Tensor:
        return empty(32 * MIB)

    memory._record_memory_history(stacks="python")
    dropped = makes_a_tensor().data_ptr()
    torch.cuda.empty_cache()
    kept = makes_a_tensor()
    with pytest.raises(torch.OutOfMemoryError):
        empty(1 << 40)
    memory._dump_snapshot(str(tmp_path / "snapshot.pickle"))
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())

    trace = [entry for entry in snapshot["device_traces"][0] if entry["action"] != "snapshot"]
    # Expandable segments map and unmap where plain ones allocate and free.
    names = {"segment_map": "segment_alloc", "segment_unmap": "segment_free"}
    assert [names.get(entry["action"], entry["action"]) for entry in trace] == [
        *("segment_alloc", "alloc", "free_requested", "free_completed", "segment_free"),
        *("segment_alloc", "alloc", "oom"),
    ]
    assert [entry["addr"] for entry in trace[:7]] == [dropped] * 5 + [kept.data_ptr()] * 2
    assert abs(trace[0]["time_us"] / 1e6 - time.time()) < 60
    [segment] = snapshot["segments"]
    for frames in (trace[1]["frames"], segment["blocks"][0]["frames"]):
        assert "makes_a_tensor" in [frame["name"] for frame in frames]
    assert "total_allocated: 32.0MiB" in _memory_viz.segsum(snapshot)
    assert "32.0MiB" in _memory_viz.trace(snapshot)
    assert "<html>" in _memory_viz.trace_plot(snapshot)


def test_the_history_keeps_only_what_it_is_asked_to() -> None:
    memory._record_memory_history(max_entries=3, context=None, skip_actions=["free_completed"])
    for size in range(1, 10):
        empty(size)
    trace = [(it["action"], it["size"]) for it in memory._snapshot()["device_traces"][0]]
    assert trace == [("free_requested", 8), ("alloc", 9), ("free_requested", 9)]
    memory._record_memory_history(None)
    assert memory._snapshot()["device_traces"][0] == []


@pytest.mark.filterwarnings("ignore:.*profiler_legacy")
def test_the_profiler_sees_each_tensor() -> None:
    """The newer profiler hears the same, but may start CUPTI, which needs a real driver."""
    with profiler_legacy.profile(profile_memory=True) as profile:
        kept = empty(4096)
    assert max(event.device_memory_usage for event in profile.function_events) == kept.nbytes


@pytest.mark.pool
def test_sharing_with_another_process_is_refused_by_name() -> None:
    with pytest.raises(RuntimeError, match="cannot be shared with another process"):
        empty(1).untyped_storage()._share_cuda_()


@pytest.mark.pool
def test_idle_pages_go_back_by_themselves_but_not_a_graphs() -> None:
    program = """
import time, torch, device_arena, device_arena.torch
device_arena.torch.use(device_arena.Pool("cuda:0", trim_after=0.01))
x, graph = torch.arange(1 << 20).cuda(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    time.sleep(0.1)
    x.copy_(x.clone())
torch.empty(1 << 25, device="cuda")
deadline = time.monotonic() + 20
while torch.cuda.memory_reserved() > 18 << 20 and time.monotonic() < deadline:
    time.sleep(0.01)
time.sleep(0.1)
graph.replay()
print(16 <= torch.cuda.memory_reserved() >> 20 <= 18, int(x.cpu()[-1]))
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"True 1048575\n"


@pytest.mark.pool
def test_a_gpu_has_one_pool(pool: object) -> None:
    import device_arena.torch

    device_arena.torch.use(pool)
    with pytest.raises(device_arena.Error, match="already has a pool for cuda:0"):
        device_arena.torch.use(device_arena.Pool("cuda:0"))


def test_a_process_exits_with_tensors_and_a_graph_alive(run_python: Callable[[str], str]) -> None:
    program = """
        import torch
        x, torch.graph = torch.arange(3).cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(torch.graph):
            torch.kept = x.clone()
        torch.graph.replay()
        print(torch.kept.cpu().tolist())
    """
    assert run_python(program) == "[0, 1, 2]\n"


@pytest.mark.pool
def test_the_free_memory_is_what_the_limit_leaves() -> None:
    limit_to(40 * MIB)
    x = empty(8 * MIB)
    for free, total in torch.cuda.mem_get_info(), torch.accelerator.get_memory_info(0):
        assert free // MIB == 40 - x.nbytes // MIB
        assert total == torch.cuda.get_device_properties(0).total_memory


@pytest.mark.pool
def test_toggling_the_cache_changes_nothing() -> None:
    torch.cuda.memory.caching_allocator_enable(False)
    x = empty(MIB)
    torch.cuda.memory.caching_allocator_enable(True)
    assert torch.cuda.memory_allocated() == x.nbytes


def test_the_sanitizers_hooks_fire(run_python: Callable[[str], str]) -> None:
    program = """
        import torch, torch.cuda._gpu_trace as trace
        torch._C._activate_gpu_trace()
        trace.register_callback_for_memory_allocation(lambda _: print("allocated"))
        trace.register_callback_for_memory_deallocation(lambda _: print("freed"))
        torch.empty(9, device="cuda")
    """
    assert run_python(program) == "allocated\nfreed\n"


@pytest.mark.pool
def test_naming_another_back_end_changes_nothing(
    run_python: Callable[[str], str], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    program = """
        import torch
        x, graph = torch.arange(3).cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x.clone()
        graph.replay()
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
            x.clone()
        print(y.cpu().tolist(), len(torch.cuda.memory_snapshot()) > 0)
    """
    assert run_python(program) == "[0, 1, 2] True\n"


@pytest.mark.pool
def test_a_setting_that_would_register_pages_for_good_is_refused(
    run_python: Callable[[str], str], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "1")
    with pytest.raises(AssertionError, match="would have NCCL use pages"):
        run_python("")


@pytest.mark.pool
def test_nccl_is_told_not_to_register_a_graphs_buffers(
    run_python: Callable[[str], str], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.delenv("NCCL_GRAPH_REGISTER", raising=False)
    assert run_python("import os; print(os.environ['NCCL_GRAPH_REGISTER'])") == "0\n"


@pytest.mark.pool
@pytest.mark.stand_in
def test_memory_can_be_exported_and_its_pages_still_move() -> None:
    import stand_in

    limit_to(8 * MIB)
    kept = [empty(2 * MIB) for _ in range(4)][::2]
    created = stand_in.count("cuMemCreate")
    kept.append(empty(4 * MIB))
    assert stand_in.count("cuMemCreate") == created
    assert stand_in.count("exportable bytes") == stand_in.count("rdma bytes") == 8 * MIB
