"""Random programs that keep PyTorch's rules for streams, and no stricter ones.

They run on PyTorch's own allocator too, which shows that they do. On the stand-in none may race.
`PROGRAMS` says how many to run, and `FIRST_SEED` from where.
"""

import contextlib
import os
import random
from dataclasses import dataclass

import pytest
import torch
from conftest import STAND_IN
from tensors import MIB, empty, limit_to
from torch.cuda import CUDAGraph, MemPool, Stream, current_stream, stream

# Only so many bytes of each tensor are used, which keeps the stand-in quick.
HEAD = 64
STEPS = 60


@dataclass(eq=False)
class Marked:
    """A tensor, the stream that made it, and the value of its first bytes."""

    tensor: torch.Tensor
    home: Stream
    mark: int


@dataclass(eq=False)
class Captured:
    graph: CUDAGraph
    source: Marked
    outputs: list[Marked]


class Program:
    def __init__(self, seed: int, has_two_gpus: bool, pool: object) -> None:
        """`pool` is None on PyTorch's own allocator, where nothing sleeps."""
        self.random = random.Random(seed)
        self.pool, self.children = pool, [pool.child(), pool.child()] if pool else []
        self.has_two_gpus = has_two_gpus
        self.marks = torch.arange(256, dtype=torch.uint8).repeat_interleave(HEAD).cuda()
        self.streams = [current_stream(), Stream(), Stream()]
        self.tensors: list[Marked] = []
        self.graphs: list[Captured] = []
        self.mem_pool: MemPool | None = None
        self.last_replay = current_stream()
        torch.cuda.synchronize()

    def allocate(self) -> torch.Tensor:
        return empty(self.random.choice([512, 2 * MIB, 2 * MIB, 4 * MIB]))

    def new(self) -> Marked:
        made = Marked(self.allocate(), current_stream(), self.random.randrange(256))
        made.tensor[:HEAD].copy_(self.marks[made.mark * HEAD :][:HEAD])
        return made

    def copy(self, source: Marked) -> Marked:
        made = Marked(self.allocate(), current_stream(), source.mark)
        made.tensor[:HEAD].copy_(source.tensor[:HEAD])
        return made

    def take(self) -> Marked:
        if not self.tensors:
            self.add()
        return self.tensors.pop(self.random.randrange(len(self.tensors)))

    def others(self, own: Stream) -> list[Stream]:
        return [it for it in self.streams if it != own]

    def branch(self, sources: list[Marked], branches: list[Stream]) -> list[Marked]:
        """Forks, and drops the source with no `record_stream` while one branch still reads it."""
        main, (left, right) = current_stream(), self.random.sample(branches, 2)
        left.wait_stream(main)
        right.wait_stream(main)
        with stream(left):
            results = [self.copy(sources.pop())]
        with stream(right):
            results.append(self.copy(self.new()))
        main.wait_stream(left)
        main.wait_stream(right)
        return results

    def check(self, it: Marked) -> None:
        with stream(it.home):
            assert it.tensor[:HEAD].cpu().tolist() == [it.mark] * HEAD

    # The steps.

    def add(self) -> None:
        with stream(self.random.choice(self.streams)):
            self.tensors.append(self.new())

    def drop(self) -> None:
        self.take()

    def read(self) -> None:
        self.check(self.take())

    def fork_and_join(self) -> None:
        sources = [self.take()]
        home = sources[0].home
        with stream(home):
            self.tensors += self.branch(sources, self.others(home))

    def hand_over(self) -> None:
        source = self.take()
        other = self.random.choice(self.others(source.home))
        other.wait_stream(source.home)
        with stream(other):
            self.tensors.append(self.copy(source))
        source.tensor.record_stream(other)

    def go_through_another_gpu(self) -> None:
        if self.has_two_gpus:
            source = self.take()
            with stream(source.home):
                there = source.tensor[:HEAD].to("cuda:1")
                self.tensors.append(Marked(there.to("cuda:0"), source.home, source.mark))

    def capture(self) -> None:
        source, graph = self.take(), CUDAGraph()
        shared = self.random.choice(self.graphs).graph.pool() if self.graphs else None
        with stream(self.streams[1]):
            self.new()  # a warm-up, whose work is still queued
            graph.capture_begin(pool=self.random.choice([shared, None]))
            outputs = [self.copy(source)]
            if self.random.random() < 0.5:
                outputs = self.branch(outputs, [self.streams[2], Stream()])
            graph.capture_end()
        self.graphs.append(Captured(graph, source, outputs))
        self.replay()

    def replay(self) -> None:
        if self.graphs:
            captured = self.random.choice(self.graphs)
            # Graphs that share a pool run one at a time, and their outputs last until the next.
            captured.source.home.wait_stream(self.last_replay)
            self.last_replay = captured.source.home
            with stream(self.last_replay):
                captured.graph.replay()
                self.tensors += [self.copy(output) for output in captured.outputs]

    def drop_a_graph(self) -> None:
        if self.graphs:
            self.graphs.pop(self.random.randrange(len(self.graphs)))

    def use_a_mem_pool(self) -> None:
        if self.mem_pool is None or self.random.random() < 0.3:
            self.mem_pool = MemPool()
        with torch.cuda.use_mem_pool(self.mem_pool):
            self.add()

    def empty_the_cache(self) -> None:
        torch.cuda.empty_cache()

    def add_at_the_limit(self) -> None:
        limit_to(torch.cuda.memory_reserved())
        with contextlib.suppress(torch.OutOfMemoryError):
            self.add()
        torch.cuda.set_per_process_memory_fraction(1.0)

    def sleep(self) -> None:
        """Others take the memory meanwhile, and a tensor and a graph may be dropped."""
        if not self.pool:
            return
        sleeper = self.random.choice([self.pool, *self.children])
        sleeper.sleep(type(self.pool)())
        assert sleeper.stats().held_bytes == 0
        segments = torch.cuda.memory_snapshot()
        assert torch.cuda.memory_allocated(0) == sum(
            it["allocated_size"] for it in segments if it["device"] == 0
        )
        with self.pool:
            steps = [self.drop_a_graph, self.empty_the_cache, *[self.drop] * bool(self.tensors)]
            for step in self.random.sample(steps, self.random.randrange(3)):
                step()
            if sleeper is not self.pool:
                self.add()
        sleeper.wake()

    def run(self) -> None:
        weights = {
            **{self.add: 4, self.drop: 8, self.read: 1, self.fork_and_join: 4, self.hand_over: 3},
            **{self.capture: 2, self.replay: 2, self.drop_a_graph: 2, self.use_a_mem_pool: 1},
            **{self.go_through_another_gpu: 1, self.empty_the_cache: 1, self.add_at_the_limit: 2},
            self.sleep: 1,
        }
        for step in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            with self.random.choice([contextlib.nullcontext(), *self.children]):
                step()
        for it in self.tensors:
            self.check(it)
        torch.cuda.synchronize()


@pytest.mark.parametrize("has_two_gpus", [False, pytest.param(True, marks=pytest.mark.two_gpus)])
def test_random_programs_run_clean(has_two_gpus: bool, pytestconfig: pytest.Config) -> None:
    first, count = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("PROGRAMS", 40))
    for seed in range(first + has_two_gpus, first + count, 2):
        print("seed", seed)
        Program(seed, has_two_gpus, pytestconfig.names.get("pool")).run()
        assert not STAND_IN or STAND_IN.races() == ""
