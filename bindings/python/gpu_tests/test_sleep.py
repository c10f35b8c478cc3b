"""Children that sleep, with their tensors and graphs."""

import contextlib
import gc
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tensors import MIB, delay, empty, filled, limit_to, values
from torch.cuda import CUDAGraph, Stream, graph, memory_allocated, memory_reserved, stream

from device_arena import AsleepError, Error, OutOfMemoryError, Pool, _buffers, _sleep, _torch_sleep

pytestmark = pytest.mark.pool


class Model:
    """A child with weights, and a graph that copies their start through its scratch memory."""

    def __init__(self, pool: Pool, value: int, shared: object = None) -> None:
        self.graph = CUDAGraph()
        with pool.child(limit="20MiB") as self.pool:
            self.weights = filled(value, 16 * MIB)
            with graph(self.graph, pool=shared):
                self.output = empty(MIB)
                self.output.copy_(empty(32 * MIB)[:MIB].copy_(self.weights[:MIB]))

    def run(self) -> set[int]:
        self.output.copy_(torch.zeros(MIB, dtype=torch.uint8))
        self.graph.replay()
        return values(self.output)


def in_snapshot() -> tuple[int, int]:
    segments = torch.cuda.memory_snapshot()
    return sum(it["allocated_size"] for it in segments), sum(it["total_size"] for it in segments)


@pytest.mark.parametrize("is_root", [False, True])
def test_a_graph_sleeps_with_its_pool_and_replays(pool: Pool, is_root: bool) -> None:
    model, host = Model(pool, 1), Pool()
    sleeper, replay = pool if is_root else model.pool, model.graph.replay
    torch.cuda.empty_cache()
    before = memory_allocated(), memory_reserved()
    slept = sleeper.sleep(host)
    assert 17 * MIB <= slept.saved_bytes <= 22 * MIB
    assert slept.freed_bytes >= 49 * MIB
    torch.cuda.empty_cache()
    assert in_snapshot() == (memory_allocated(), memory_reserved())
    # Some versions of PyTorch keep the state of the generator for all graphs.
    assert memory_allocated() <= 1024
    assert memory_reserved() == before[1] - slept.freed_bytes
    with pytest.raises(AsleepError, match="wake"):
        replay()
    for tensor in model.weights, model.output:
        with pytest.raises(RuntimeError, match="asleep"):
            tensor.cpu()
    sleeper.wake()
    assert in_snapshot() == (memory_allocated(), memory_reserved()) == before
    assert (model.run(), host.stats().held_bytes) == ({1}, 0)

    sleeper.sleep_discarding()
    sleeper.wake()
    assert values(model.weights) == {0}
    model.weights.copy_(filled(2, 16 * MIB))
    assert model.run() == {2}


def test_a_child_wakes_with_its_graphs_before_the_root(pool: Pool) -> None:
    first, second = Model(pool, 1), Model(pool, 2)
    pool.sleep(Pool())
    first.pool.wake()
    assert memory_reserved() < 60 * MIB
    with pytest.raises(AsleepError):
        second.graph.replay()
    first.graph.replay()
    pool.wake()
    assert (first.run(), second.run()) == ({1}, {2})


def test_a_graph_that_woke_first_and_slept_again_wakes_with_the_parent(pool: Pool) -> None:
    engine, host = pool.child(), Pool()
    model = Model(engine, 1)
    engine.sleep(host)
    model.pool.wake()
    engine.sleep(host)
    engine.wake()
    assert (model.pool.is_asleep, model.run()) == (False, {1})

    pool.sleep(host)
    model.pool.wake()
    engine.sleep(host)
    pool.wake()
    engine.wake()
    assert (model.pool.is_asleep, model.run()) == (False, {1})


def test_a_wake_just_before_a_sleep_leaves_its_graphs_with_it(
    pool: Pool, monkeypatch: pytest.MonkeyPatch
) -> None:
    model, own = Model(pool, 1), _sleep._put_to_sleep

    def after_a_wake(*arguments: object) -> object:
        monkeypatch.undo()
        model.pool.wake()
        return own(*arguments)

    monkeypatch.setattr(_sleep, "_put_to_sleep", after_a_wake)
    model.pool.sleep(Pool())
    with pytest.raises(AsleepError):
        model.graph.replay()
    model.pool.wake()
    assert model.run() == {1}


@pytest.mark.parametrize("is_root", [False, True])
def test_a_graph_that_is_dropped_asleep_needs_no_room(pool: Pool, is_root: bool) -> None:
    model = Model(pool, 1)
    sleeper = pool if is_root else model.pool
    sleeper.sleep(Pool())
    del model.graph, model.output
    limit_to(24 * MIB)
    sleeper.wake()
    assert values(model.weights) == {1}


def test_the_output_of_a_graph_that_is_dropped_asleep_wakes(pool: Pool) -> None:
    model = Model(pool, 1)
    model.run()
    model.pool.sleep(Pool())
    del model.graph
    model.pool.wake()
    assert values(model.output) == {1}


def test_a_graph_does_not_keep_its_request_and_sleeps_with_the_parent(pool: Pool) -> None:
    x, captured, tenant = filled(1), CUDAGraph(), pool.child(limit="8MiB")

    def capture() -> torch.Tensor:
        with graph(captured):
            return x.clone()

    y = tenant.child(reserve="8MiB").wrap(capture)()
    assert tenant.available() == 8 * MIB
    tenant.sleep(Pool())
    with pytest.raises(AsleepError):
        captured.replay()
    tenant.wake()
    captured.replay()
    assert values(y) == {1}
    assert not hasattr(torch._C._CUDAGraph.replay, "__code__"), "a replay is still being checked"


def test_queued_work_finishes_first(pool: Pool) -> None:
    source, streams = filled(3), [Stream(), Stream()]
    with pool.child() as child:
        targets = [filled(0), filled(0)]
    torch.cuda.synchronize()
    for side, target in zip(streams, targets, strict=True):
        with stream(side):
            delay()
            target.copy_(source)
    child.sleep(Pool())
    child.wake()
    assert [values(it) for it in targets] == [{3}, {3}]


def test_a_wake_that_has_room_for_a_part_keeps_none(pool: Pool) -> None:
    model = Model(pool, 1)
    model.pool.sleep(Pool())
    limit_to(64 * MIB)
    other = empty(20 * MIB)
    with pytest.raises(OutOfMemoryError, match="wake"):
        model.pool.wake()
    assert model.pool.is_asleep
    assert memory_reserved() <= 22 * MIB
    del other
    limit_to(40 * MIB)
    with pytest.raises(OutOfMemoryError, match="graphs") as refusal:
        model.pool.wake(wait=float("inf"))
    assert not refusal.value.is_temporary
    limit_to(64 * MIB)
    model.pool.wake()
    assert model.run() == {1}


def test_a_wake_that_gives_up_guards_its_graphs_tensors_again(pool: Pool) -> None:
    model, sibling = Model(pool, 1), pool.child()
    model.pool.sleep(Pool())
    limit_to(64 * MIB)
    _other = empty(20 * MIB)

    def give_up() -> None:
        if memory_reserved() > 50 * MIB:
            sibling.wake()
            raise TimeoutError

    with pytest.raises(TimeoutError):
        _sleep.wake(model.pool, 60, give_up)
    with pytest.raises(RuntimeError, match="asleep"):
        model.output.data_ptr()


def test_two_waiters_that_each_have_a_part_both_get_their_turn(pool: Pool) -> None:
    models, host = [Model(pool, 1), Model(pool, 2)], Pool()
    for model in models:
        model.pool.sleep(host)
    limit_to(96 * MIB)
    others = [empty(20 * MIB), empty(70 * MIB)]

    def serve(model: Model) -> set[int]:
        model.pool.wake(wait=60)
        result = model.run()
        model.pool.sleep(host)
        return result

    threading.Timer(0.3, others.pop).start()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(serve, models)) == [{1}, {2}]


def test_a_private_pool_that_two_children_share_stays_awake(pool: Pool) -> None:
    first = Model(pool, 1)
    first.pool.sleep(Pool())
    second = Model(pool, 2, shared=first.graph.pool())
    assert second.run() == {2}
    with pytest.raises(AsleepError):
        first.graph.replay()
    first.pool.wake()
    second.pool.sleep_discarding()
    assert first.run() == {1}


def test_a_mem_pool_sleeps_with_the_child_that_uses_it(pool: Pool) -> None:
    private = torch.cuda.MemPool(use_on_oom=True)
    with pool.child() as child, torch.cuda.use_mem_pool(private):
        x = filled(1, 8 * MIB)
    child.sleep(Pool())
    assert memory_reserved() == 0
    limit_to(4 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        empty(6 * MIB)
    limit_to(64 * MIB)
    child.wake()
    assert values(x) == {1}


def test_all_can_be_dropped_asleep(pool: Pool) -> None:
    model, host = Model(pool, 1), Pool()
    model.pool.sleep(host)
    with model.pool, pytest.raises(AsleepError):
        CUDAGraph().capture_begin()
    del model
    gc.collect()
    torch.cuda.empty_cache()
    assert (memory_allocated(), pool.stats().sleeping_bytes, host.stats().live_bytes) == (0, 0, 0)


def test_no_other_pool_is_left_with_a_sleeping_workspace(run_python: Callable[[str], str]) -> None:
    program = """
        import os
        os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
        import torch
        x, graph, side = torch.ones(64, 64).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with pool.child() as child, torch.cuda.stream(side):
            x @ x
        print(child.stats().live_bytes > 0)
        with torch.cuda.graph(graph, stream=side):
            x @ x
        print(child.stats().live_bytes)
        with child:
            x @ x
        print(child.sleep(device_arena.Pool()).saved_bytes)
        x @ x, graph.replay()
        pool.sleep(device_arena.Pool())
        torch.cuda.empty_cache()
    """
    assert run_python(program).split() == ["True", "0", "0"]


def test_a_model_that_is_loaded_in_a_child_sleeps_with_it(pool: Pool, tmp_path: Path) -> None:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=100, hidden_size=64, intermediate_size=128, num_hidden_layers=2
    )
    saved = transformers.LlamaForCausalLM(config)
    saved.save_pretrained(tmp_path)
    with pool.child() as child:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, device_map="cuda", use_kernels=False
        )
    child.sleep(Pool())
    assert memory_allocated() == 0
    with pytest.raises(RuntimeError, match="asleep"):
        model(torch.tensor([[1, 2]]).cuda())
    child.wake()
    for loaded, weight in zip(model.parameters(), saved.parameters(), strict=True):
        assert torch.equal(loaded.cpu(), weight)


def test_a_discard_keeps_a_buffer_and_spares_a_capture(pool: Pool) -> None:
    module, captured, side = torch.nn.Module(), CUDAGraph(), Stream()
    with pool.child() as child, stream(side):
        delay()
        module.register_buffer("table", filled(3), persistent=False)
    child.sleep_discarding()
    child.wake()
    with graph(captured):
        with pytest.raises(Error, match="capture"):
            child.sleep_discarding()
        output = module.table.clone()
    captured.replay()
    assert values(output) == {3}


def test_a_discard_spares_the_only_copy_of_an_attribute_in_a_mem_pool(pool: Pool) -> None:
    module, private = torch.nn.Module(), torch.cuda.MemPool()
    with pool.child() as parent, parent.child() as child, torch.cuda.use_mem_pool(private):
        module.table = filled(3, 17 * MIB)
    parent.sleep(Pool())
    with pytest.raises(Error, match="wake the pool before"):
        child.sleep_discarding()
    parent.wake()
    assert values(module.table) == {3}


@pytest.mark.parametrize("step", [(_buffers, "_copy_of"), (_torch_sleep.Engine, "settle")])
def test_a_buffers_copies_spare_a_capture_that_begins_just_before(
    pool: Pool, monkeypatch: pytest.MonkeyPatch, step: tuple[object, str]
) -> None:
    module, captured, side, source = torch.nn.Module(), CUDAGraph(), Stream(), filled(5)
    with pool.child() as child:
        module.register_buffer("table", filled(3), persistent=False)
    torch.cuda.synchronize()
    may_begin, has_begun, may_end = (threading.Event() for _ in range(3))
    own = getattr(*step)

    def capture() -> torch.Tensor:
        may_begin.wait(60)
        with stream(side):
            captured.capture_begin()
            has_begun.set()
            may_end.wait(2)
            output = source.clone()
            captured.capture_end()
        return output

    def overtaken(*arguments: object) -> object:
        may_begin.set()
        has_begun.wait(1)
        return own(*arguments)

    if step[1] == "settle":
        child.sleep_discarding()
    monkeypatch.setattr(*step, overtaken)
    with ThreadPoolExecutor() as threads:
        output = threads.submit(capture)
        if child.is_asleep:
            child.wake()
        else:
            # The capture begins after the copies, and may be in time to rule out the sleep.
            with contextlib.suppress(Error):
                child.sleep_discarding()
        may_end.set()
    child.wake()
    captured.replay()
    assert (values(output.result()), values(module.table)) == ({5}, {3})
