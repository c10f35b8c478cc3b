"""Stock PyTorch on a pool. Most tests share this process."""

import copy
import io
import pickle
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import device_arena.torch
from device_arena import Pool, _torch_shim

MIB = 1 << 20


def train_and_infer() -> torch.Tensor:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(2), nn.Linear(900, 32)),
        nn.TransformerEncoderLayer(32, 4, 64, batch_first=True),
    )
    images = torch.randn(4, 3, 32, 32)
    model(images).square().sum().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
        return model.eval()(images)


# These are made before any test has given PyTorch a pool.
EXPECTED = train_and_infer()
EARLIER = [torch.arange(1000), torch.ones(100, 100).to_mkldnn()]


@pytest.fixture
def pool() -> Pool:
    pool = Pool(limit="64MiB")
    device_arena.torch.use(pool)
    return pool


def test_outputs_are_identical_and_memory_goes_back(pool: Pool) -> None:
    assert torch.equal(train_and_infer(), EXPECTED)
    assert pool.stats().allocations > 100
    pool.trim()
    assert (pool.stats().live_bytes, pool.stats().held_bytes) == (0, 0)


def test_a_refusal_has_the_pools_message_and_the_next_request_works(pool: Pool) -> None:
    kept = torch.ones(40 * MIB, dtype=torch.uint8)
    with pytest.raises(
        torch.OutOfMemoryError, match=r" out of memory\. .*cannot allocate 40.*limit is 64"
    ):
        kept + 1
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**63 - 1, dtype=torch.uint8)
    assert (kept[:MIB] + 1).sum() == 2 * MIB
    assert pool.stats().held_peak <= 64 * MIB
    assert torch.empty(0).data_ptr() == 0


def test_earlier_tensors_stay_valid_and_go_back_where_they_came_from(pool: Pool) -> None:
    plain, mkldnn = EARLIER
    assert plain.resize_(100_000)[:1000].sum() == 499_500
    assert mkldnn.to_dense().sum() == 10_000
    EARLIER.clear()
    del plain, mkldnn

    tensors = [torch.ones(MIB), torch.ones(100, 100).to_mkldnn()]
    second = Pool()
    device_arena.torch.use(second)
    doubled = tensors[0] * 2
    assert (pool.stats().live_blocks, second.stats().live_bytes) == (2, doubled.nbytes)
    tensors.clear()
    assert pool.stats().live_blocks == 0


def test_loaded_and_copied_tensors_are_the_pools(pool: Pool) -> None:
    file = io.BytesIO()
    torch.save(torch.arange(MIB, dtype=torch.int32), file)
    file.seek(0)
    loaded = torch.load(file)
    assert pool.stats().live_bytes == 4 * MIB
    copies = [copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))]
    assert all(torch.equal(copied, loaded) for copied in copies)
    assert pool.stats().live_bytes == 12 * MIB
    assert torch.UntypedStorage([1, 2]).tolist() == [1, 2]
    assert torch.UntypedStorage(1 << 40, device="meta").device.type == "meta"


def test_threads_share_the_pool(pool: Pool) -> None:
    def work(number: int) -> torch.Tensor:
        return sum(torch.full((10_000 + number,), number) for _ in range(50))

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, range(32)))
    assert [int(result.min()) for result in results] == [50 * number for number in range(32)]
    del results
    assert pool.stats().live_blocks == 0


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_data_loader_workers_fork_beside_a_busy_thread(pool: Pool) -> None:
    rows, done = torch.arange(64_000).reshape(64, 1000), []

    def churn() -> None:
        while not done:
            torch.empty(100_000)

    with ThreadPoolExecutor(1) as threads:
        churning = threads.submit(churn)
        try:
            loader = torch.utils.data.DataLoader(
                rows, 8, num_workers=2, collate_fn=lambda it: torch.stack(it) * 2, timeout=120
            )
            assert torch.equal(torch.cat(list(loader)), rows * 2)
        finally:
            done.append(True)
        churning.result()


def test_the_profiler_and_a_recording_see_each_tensor(pool: Pool, tmp_path: Path) -> None:
    with (
        pool.record(tmp_path / "trace.csv"),
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        kept = torch.empty(1000)
    assert (tmp_path / "trace.csv").read_text().endswith(f",{kept.nbytes}\n")
    assert max(event.cpu_memory_usage for event in profile.function_events) == kept.nbytes


def test_without_a_compiler_the_error_says_so(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(device_arena.Error, match=r"no C\+\+ compiler 'no-such-compiler'"):
        _torch_shim.build()
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(device_arena.Error, match="cannot compile"):
        _torch_shim.build()
    assert list((tmp_path / "device-arena").iterdir()) == []


def test_a_second_process_needs_no_compiler_and_exits_with_tensors_alive(
    pool: Pool, run_python: Callable[..., str]
) -> None:
    program = """
        import atexit, gc, torch, device_arena, device_arena.torch
        atexit.register(lambda: print(int((kept + torch.ones(1)).sum())))
        device_arena.torch.use(device_arena.Pool(trim_after=0.001))
        gc.collect()
        torch.kept = kept = torch.ones(1000)
    """
    assert run_python(program, CXX="no-such-compiler") == "2000\n"


def test_a_cuda_pool_is_refused_by_a_pytorch_that_cannot_take_it(
    run_python: Callable[..., str],
) -> None:
    root = Path(__file__).parents[3]
    subprocess.run([root / "tests/cuda/stand_in/build", root / "target/c"], check=True)
    program = """
        import torch, device_arena, device_arena.torch

        pool = device_arena.Pool("CUDA:1", capacity="1GiB")
        for built, version, used in [(0, "2.16.0", 0), (1, "2.9.1+cu130", 0), (1, "2.11.0", 1)]:
            torch.backends.cuda.is_built, torch.cuda.is_initialized = lambda: built, lambda: used
            torch.__version__ = torch.torch_version.TorchVersion(version)
            try:
                device_arena.torch.use(pool)
            except device_arena.Error as error:
                print(error)
    """
    assert run_python(program, LD_PRELOAD=str(root / "target/c/libcuda.so")).splitlines() == [
        "PyTorch 2.16.0 was built without CUDA",
        "a CUDA pool needs PyTorch 2.11 or later, not 2.9.1+cu130",
        "PyTorch has already used CUDA; give it the pool before that",
    ]
