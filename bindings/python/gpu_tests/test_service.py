"""Child pools, labels, the KV cache and the prefix cache."""

import asyncio
import importlib.util
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from tensors import MIB, empty, filled, limit_to, values

import device_arena
from device_arena import KvCache, Pool

pytestmark = pytest.mark.pool
# The stand-ins copy bytes, and compute nothing.
HAS_KERNELS = importlib.util.find_spec("stand_in") is None


def test_requests_take_turns_and_their_tensors_outlive_them(pool: Pool) -> None:
    limit_to(64 * MIB)

    def serve(number: int) -> tuple[int, torch.Tensor]:
        with pool.child(limit="40MiB", reserve="40MiB", wait=60) as request:
            scratch, result = empty(30 * MIB), filled(number)
            with pytest.raises(torch.OutOfMemoryError, match="limit"):
                empty(12 * MIB)
            del scratch
        return request.stats().live_peak, result

    with ThreadPoolExecutor(4) as threads:
        peaks, results = zip(*threads.map(serve, range(6)), strict=True)
    assert peaks == (31 * MIB,) * 6
    assert [values(result) for result in results] == [{number} for number in range(6)]


def test_a_child_cannot_be_given_to_pytorch(pool: Pool) -> None:
    with pytest.raises(ValueError, match="is a child"):
        device_arena.torch.use(pool.child())


def test_each_task_has_its_own_child_and_label(pool: Pool) -> None:
    async def serve(size: int) -> tuple[Pool, torch.Tensor]:
        with pool.child() as request, pool.label(f"task {size}"):
            await asyncio.sleep(0)
            return request, empty(size * MIB)

    async def main() -> list[tuple[Pool, torch.Tensor]]:
        return await asyncio.gather(serve(1), serve(2))

    for size, (request, tensor) in enumerate(asyncio.run(main()), 1):
        assert f'({tensor.nbytes} bytes) in 1 block: "task {size}"' in request.report()


def test_a_future_does_not_keep_a_refused_requests_tensors() -> None:
    limit_to(64 * MIB)

    def serve(size: int) -> int:
        first = empty(40 * MIB)
        return len(first) + len(empty(size * MIB))

    with ThreadPoolExecutor(1) as threads:
        futures = [threads.submit(serve, size) for size in (40, 1)]
        wait(futures)
    assert isinstance(futures[0].exception(), torch.OutOfMemoryError)
    assert futures[1].result() == 41 * MIB


def test_use_can_be_undone_and_weights_adopted(run_python: Callable[[str], str]) -> None:
    program = """
        import torch
        kept = torch.arange(1000).cuda()
        device_arena.torch.stop_using(pool)
        model = torch.nn.Linear(1024, 1024)
        expected = model.weight.clone()
        model.cuda()
        assert pool.stats().live_bytes == kept.nbytes and kept.cpu().sum() == 499_500
        assert torch.cuda.memory_allocated() >= expected.nbytes
        del kept
        assert pool.stats().held_bytes == 0

        device_arena.torch.use(pool)
        device_arena.torch.adopt(model)
        assert pool.stats().live_bytes == expected.nbytes + model.bias.nbytes
        assert torch.equal(model.weight.cpu(), expected)
    """
    run_python(program)


def test_the_launcher_limits_a_gpu() -> None:
    program = "import torch; [torch.empty(it << 20, dtype=torch.uint8, device=0) for it in (9, 99)]"
    options = ["--device=cuda:0", "--limit=64MiB", "--report"]
    command = [sys.executable, "-m", "device_arena", *options, "-c", program]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert "CUDA out of memory. cuda:0: cannot allocate 99.0 MiB" in errors
    assert "cuda:0: peaks of 9.0 MiB live" in errors


def test_a_plane_is_a_tensor_and_its_blocks_come_back_from_the_host(pool: Pool) -> None:
    limit_to(64 * MIB)
    # A block fills a page, so that the null block keeps no other on the GPU.
    planes = 2 * MIB // (16 * 256)
    cache = KvCache(pool, planes, 256, spill_to=KvCache(Pool(), planes, 256))
    plane, expected = (
        torch.from_dlpack(cache.raw_plane(1, torch.float32, (4, 16))),
        torch.randn(16, 4, 16),
    )
    with cache.lookup() as first:
        first.grow(16)
        plane[first.table()[0]].copy_(expected)
        first.publish(range(16))
    empty(62 * MIB)
    with cache.lookup(range(17)) as second:
        assert torch.equal(plane[second.table()[0]].cpu(), expected)
        checked = cache.plane(1, torch.float32, (4, 16))
        checked[second, 3] = expected[0].cuda()
        assert "cuda:0" in repr(checked)
        if HAS_KERNELS:
            assert torch.equal(checked[second, 2:4].cpu(), expected[[2, 0]])
    assert cache.stats().lower_hit_tokens == 16


@pytest.mark.parametrize("on_own_stream", [False, True])
def test_generate_skips_a_shared_prefix(pool: Pool, on_own_stream: bool) -> None:
    transformers = pytest.importorskip("transformers", "5.17")
    from device_arena.transformers import PrefixCache

    torch.manual_seed(0)
    config = transformers.Gemma3TextConfig(
        **{"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16},
        **{"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
        **{"sliding_window": 24, "initializer_range": 0.3, "eos_token_id": None},
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().cuda()
    cache = PrefixCache(pool, model, spill_to=device_arena.Pool())
    # With the tokens on the CPU, `generate` branches on nothing that the GPU has computed.
    ids = torch.randint(2, 99, (1, 100))
    arguments = {"inputs": ids.cuda() if HAS_KERNELS else ids, "max_new_tokens": 4}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_own_stream else None):
        with pool.child(reserve="64MiB"):
            outputs = [cache.generate(**arguments).tolist() for _ in range(2)]
        if HAS_KERNELS:
            assert outputs == [model.generate(**arguments).tolist()] * 2
    assert (cache.stats().hit_tokens, cache.stats().plain_calls) == (96, 0)
