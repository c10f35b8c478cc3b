"""The memory of CUDA graphs."""

import threading
from collections.abc import Callable

import pytest
import torch
from tensors import MIB, delay, empty, filled, limit_to, values
from torch.cuda import CUDAGraph, Stream, current_stream, graph, memory_reserved, stream


def test_a_replay_leaves_later_tensors_alone() -> None:
    x, g, side = filled(1), CUDAGraph(), Stream()
    with graph(g, stream=side):
        dropped_inside = x.clone()
        y, dropped_later = dropped_inside.clone(), x.clone()
        del dropped_inside
    del dropped_later
    torch.cuda.empty_cache()
    others = [filled(2) for _ in range(8)]
    with stream(side):
        others += [filled(2) for _ in range(8)]
    x.copy_(filled(3))
    g.replay()
    assert values(y) == {3}
    assert all(values(other) == {2} for other in others)


def test_a_capture_reuses_what_it_frees() -> None:
    x, g = filled(1, 4 * MIB), CUDAGraph()
    before = memory_reserved()
    with graph(g):
        y = x
        for _ in range(200):
            y = y.clone()
    assert memory_reserved() - before <= 24 * MIB
    g.replay()
    assert values(y) == {1}


def test_graphs_that_are_dropped_return_their_memory() -> None:
    x = filled(1, 32 * MIB)
    before = memory_reserved()
    for _ in range(20):
        g = CUDAGraph()
        with graph(g):
            x.clone()
        g.replay()
    assert torch.cuda.max_memory_reserved() <= before + 64 * MIB
    del g
    torch.cuda.empty_cache()
    assert memory_reserved() == before


def test_an_output_outlives_its_graph_and_keeps_only_its_own_memory() -> None:
    x, g = filled(1), CUDAGraph()
    with graph(g):
        y = x.clone()
        empty(64 * MIB).zero_()
    g.replay()
    del g
    later = filled(2, 64 * MIB)
    assert (values(y), values(later)) == ({1}, {2})
    del later
    torch.cuda.empty_cache()
    assert memory_reserved() <= 4 * MIB


def test_no_request_and_no_limit_takes_a_graphs_memory() -> None:
    x, g = filled(1, 32 * MIB), CUDAGraph()
    with graph(g):
        x.copy_(x.clone())
    limit_to(80 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        empty(32 * MIB)
    limit_to(2 * MIB)
    torch.cuda.empty_cache()
    g.replay()
    assert values(x) == {1}
    assert memory_reserved() >= 64 * MIB
    del g
    limit_to(80 * MIB)
    empty(32 * MIB)


def test_a_refusal_leaves_the_capture_valid() -> None:
    x, g = filled(1), CUDAGraph()
    limit_to(16 * MIB)
    with graph(g):
        with pytest.raises(torch.OutOfMemoryError):
            empty(32 * MIB)
        y = x.clone()
    g.replay()
    assert values(y) == {1}


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch never ends such a capture")
def test_a_capture_that_is_ruined_keeps_only_its_own_memory(
    run_python: Callable[[str], str],
) -> None:
    program = """
        import torch
        x, graph = torch.zeros(1 << 23).cuda(), torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph):
                x.clone()
                torch.cuda.synchronize()
        except RuntimeError:
            del x, graph
            torch.cuda.empty_cache()
            print(torch.cuda.memory_reserved() >> 20)
    """
    assert int(run_python(program)) <= 32


def test_graphs_share_a_pool_which_lasts_as_long_as_any() -> None:
    x, shared, captured = filled(1, 32 * MIB), torch.cuda.graph_pool_handle(), []
    for size in range(32, 12, -1):
        g = CUDAGraph()
        with graph(g, pool=shared):
            captured.append((g, x[: size * MIB].clone()[:100].clone()))
    assert memory_reserved() <= 68 * MIB
    g, y = captured.pop()
    captured.clear()
    torch.cuda.empty_cache()
    other = filled(2, 32 * MIB)
    g.replay()
    assert (values(y), values(other)) == ({1}, {2})


def test_branches_that_run_at_once_share_no_memory() -> None:
    ones, twos, g, side = filled(1), filled(2), CUDAGraph(), Stream()
    with graph(g):
        side.wait_stream(current_stream())
        outputs = []
        for _ in range(3):
            outputs.append(ones.clone().clone())
            with stream(side):
                outputs.append(twos.clone().clone())
        current_stream().wait_stream(side)
    g.replay()
    assert [values(output) for output in outputs] == [{1}, {2}] * 3


def fork_and_join(x: torch.Tensor, steps: int) -> tuple[CUDAGraph, torch.Tensor]:
    """Each step hands a tensor to a second stream and back, and frees both."""
    g, side = CUDAGraph(), Stream()
    with graph(g):
        y = x.clone()
        for _ in range(steps):
            side.wait_stream(current_stream())
            with stream(side):
                z = y.clone()
            y.record_stream(side)
            del y
            empty(x.nbytes).zero_()
            current_stream().wait_stream(side)
            y = z.clone()
            z.record_stream(current_stream())
            del z
    return g, y


def test_record_stream_in_a_capture_delays_reuse() -> None:
    x = filled(1)
    g, y = fork_and_join(x, 5)
    g.replay()
    assert values(y) == {1}


def test_a_branch_does_not_get_what_another_still_reads() -> None:
    source, g, left, right = filled(1, 8 * MIB), CUDAGraph(), Stream(), Stream()
    with graph(g):
        main, x = current_stream(), source.clone()
        left.wait_stream(main)
        right.wait_stream(main)
        with stream(left):
            x = x.clone()
        with stream(right):
            empty(8 * MIB).zero_()
        main.wait_stream(left)
        main.wait_stream(right)
    g.replay()
    assert values(x) == {1}


def test_a_graph_does_not_get_what_a_warm_up_still_uses() -> None:
    x, g = filled(1, 8 * MIB), CUDAGraph()
    with stream(Stream()):
        delay()
        empty(8 * MIB).zero_()
        g.capture_begin()
        y = x.clone()
        g.capture_end()
    g.replay()
    torch.cuda.synchronize()
    assert values(y) == {1}


@pytest.mark.pool
@pytest.mark.two_gpus
def test_a_graph_keeps_its_scratch_memory_on_a_second_gpu() -> None:
    source, target = filled(7).to("cuda:1"), filled(0).to("cuda:1")
    g, side = CUDAGraph(), Stream("cuda:1")
    torch.cuda.synchronize(1)
    with graph(g):
        main = current_stream()
        side.wait_stream(main)
        with stream(side):
            target.copy_(source.clone())
        main.wait_stream(side)
    with stream(side):
        later = torch.full((MIB,), 9, dtype=torch.uint8).to("cuda:1")
    g.replay()
    torch.cuda.synchronize()
    assert (values(later), values(target)) == ({9}, {7})


@pytest.mark.pool
def test_a_graph_is_not_bound_by_the_request_that_captured_it(pool: object) -> None:
    g = CUDAGraph()
    with pool.child(limit="2MiB") as request, graph(g):
        empty(8 * MIB).zero_()
    assert request.stats().live_peak < MIB


@pytest.mark.pool
def test_idle_prefixes_give_way_to_a_capture(pool: object) -> None:
    import device_arena

    limit_to(32 * MIB)
    x, g, cache = filled(2), CUDAGraph(), device_arena.KvCache(pool, 8, 2048)
    for token in range(8):
        with cache.lookup() as sequence:
            sequence.grow(512)
            sequence.publish([token] * 512)
    with graph(g):
        y = x.clone()
        empty(8 * MIB).zero_()
    g.replay()
    assert values(y) == {2}


def test_a_graph_may_be_dropped_during_another_capture() -> None:
    x, first, second = filled(1, 32 * MIB), CUDAGraph(), CUDAGraph()
    with graph(first):
        kept = x.clone()
    first.replay()
    with graph(second, capture_error_mode="relaxed"):
        del kept, first
        y = x.clone()
    second.replay()
    assert values(y) == {1}
    del second, y
    torch.cuda.empty_cache()
    assert memory_reserved() == 32 * MIB


def test_a_tensor_from_before_the_capture_goes_back_with_the_graph() -> None:
    g, side = CUDAGraph(), Stream()
    with stream(side):
        x = filled(1, 32 * MIB)
    with graph(g, stream=side):
        x.zero_()
        del x
    del g
    torch.cuda.empty_cache()
    assert memory_reserved() == 0


@pytest.mark.pool
def test_a_replay_leaves_alone_what_follows_a_tensor_that_the_capture_dropped() -> None:
    g, side = CUDAGraph(), Stream()
    with stream(side):
        x = empty(MIB)
    with graph(g, stream=side):
        x.zero_()
        del x
    with stream(side):
        later = filled(1)
        g.replay()
        assert values(later) == {1}


def test_another_thread_allocates_outside_the_capture() -> None:
    x, g, made = filled(1), CUDAGraph(), []

    def allocate() -> None:
        with stream(Stream()):
            made.append(empty(32 * MIB))

    with graph(g, capture_error_mode="thread_local"):
        y = x.clone()
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()
    made.clear()
    torch.cuda.empty_cache()
    g.replay()
    assert values(y) == {1}
    assert memory_reserved() <= 6 * MIB


@pytest.mark.pool
def test_a_thread_that_trims_cannot_ruin_a_capture(pool: object) -> None:
    import device_arena

    x, g, errors = filled(1), CUDAGraph(), []

    def trim() -> None:
        try:
            pool.trim()
        except device_arena.Error as error:
            errors.append(str(error))

    with stream(Stream()):
        with stream(torch.cuda.default_stream()):
            empty(32 * MIB)
        g.capture_begin()
        thread = threading.Thread(target=trim)
        thread.start()
        thread.join()
        y = x.clone()
        g.capture_end()
    g.replay()
    assert values(y) == {1}
    assert "captured" in errors[0]


def test_graphed_callables_run_forward_and_backward() -> None:
    class Copy(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x.clone().clone()

    def sample() -> tuple[torch.Tensor]:
        return (torch.zeros(1000).cuda().requires_grad_(),)

    first, second = torch.cuda.make_graphed_callables((Copy(), Copy()), (sample(), sample()))
    for scale in (1.0, 2.0):
        data = torch.arange(1000.0) * scale
        x = data.cuda().requires_grad_()
        y = second(first(x))
        y.backward((-data).cuda())
        assert torch.equal(y.cpu(), data)
        assert torch.equal(x.grad.cpu(), -data)
