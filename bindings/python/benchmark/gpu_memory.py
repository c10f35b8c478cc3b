"""A pool as PyTorch's CUDA allocator, beside PyTorch's own and its expandable segments.

Usage: tests/cuda/runtime/run PYTHON bindings/python/benchmark/gpu_memory.py [TRACE ...]

It runs on the stand-in driver, which counts the memory and the calls. Each allocator has a process.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import stand_in
import torch
from trace_replay import SETTINGS, TRACES, Trace

MIB = 1 << 20
PAGE = 2 * MIB
GPU_MEMORY = 80 << 30
BATCHES = [1, 2, 4, 8, 12, 16, 24, 32, 48, 64]

# For each row of a table, its figure.
Column = dict[str, float]


def held_peak(work: Callable[[], object]) -> int:
    """The most that the driver had given out during `work`, which starts with an empty cache."""
    gc.collect()
    torch.cuda.empty_cache()
    before = stand_in.count("bytes")
    stand_in.reset_peak()
    work()
    return stand_in.count("peak bytes") - before


def driver_calls(work: Callable[[], object]) -> int:
    """Without those that `torch.empty` makes on any allocator, to choose its GPU."""

    def count() -> int:
        return stand_in.count("calls") - stand_in.count("cuDevicePrimaryCtxGetState")

    before = count()
    work()
    return count() - before


def smallest_limit(trace: Trace, enough: int) -> int:
    """By bisection, to a page or to half a percent."""
    short, enough = trace.live_peak // PAGE, -(-enough // PAGE)
    while enough - short > max(1, short // 200):
        middle = (short + enough) // 2
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((middle * PAGE + 1) / GPU_MEMORY)
        try:
            trace.replay()
            enough = middle
        except torch.OutOfMemoryError:
            short = middle
    torch.cuda.set_per_process_memory_fraction(1.0)
    return enough * PAGE


def nanoseconds(trace: Trace) -> float:
    """Processor time for each tensor, in the quickest of five turns of at least 20,000 tensors."""
    rounds = 1 + 40_000 // len(trace.steps)

    def turn() -> int:
        started = time.thread_time_ns()
        for _ in range(rounds):
            trace.replay()
        return time.thread_time_ns() - started

    return min(turn() for _ in range(5)) / (rounds * len(trace.steps) / 2)


def graphs(batches: list[int], *, shared: bool) -> Callable[[], object]:
    """Captures an encoder once for each batch size, and keeps each graph and its output."""
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, device="cuda")
    model = torch.nn.Sequential(*[layer] * 4).eval()
    inputs = torch.empty(max(batches), 128, 1024, device="cuda")

    @torch.inference_mode()
    def capture() -> None:
        pool, kept = torch.cuda.graph_pool_handle() if shared else None, []
        for batch in batches:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                kept.append((graph, model(inputs[:batch])[:, 0].clone()))

    # cuBLAS takes its workspace in the first capture, and keeps it.
    with torch.cuda.graph(torch.cuda.CUDAGraph()), torch.inference_mode():
        model(inputs[:1, :1])
    return capture


def measure(allocator: str, traces: list[Trace], parts: list[str]) -> dict[str, Column]:
    stand_in.set_option("memory", GPU_MEMORY)
    if allocator == "pool":
        import device_arena.torch

        device_arena.torch.use(device_arena.Pool("cuda:0"))
    tables: dict[str, Column] = {}

    def note(table: str, row: str, figure: float) -> None:
        tables.setdefault(table, {})[row] = figure

    for trace in traces:
        held = held_peak(trace.replay)
        if "memory" in parts:
            note("held with no limit, over the live peak", trace.name, held / trace.live_peak)
            limit = smallest_limit(trace, held)
            note("smallest limit, over the live peak", trace.name, limit / trace.live_peak)
        if "calls" in parts:
            torch.cuda.empty_cache()
            note("driver calls, first time", trace.name, driver_calls(trace.replay))
            note("driver calls, second time", trace.name, driver_calls(trace.replay))
        if "time" in parts:
            note("nanoseconds for each tensor", trace.name, nanoseconds(trace))
    if "graphs" in parts:
        for row, capture in {
            "one pool, largest first": lambda: graphs(BATCHES[::-1], shared=True),
            "one pool, smallest first": lambda: graphs(BATCHES, shared=True),
            "a pool for each": lambda: graphs(BATCHES, shared=False),
        }.items():
            note("MiB for graphs of ten batch sizes", row, held_peak(capture()) / MIB)
    return tables


def show(title: str, columns: dict[str, Column]) -> None:
    rows = {row: [it[row] for it in columns.values()] for row in next(iter(columns.values()))}
    if all(all(figures) for figures in rows.values()):
        rows["geometric mean"] = [statistics.geometric_mean(it.values()) for it in columns.values()]
    digits = 3 if "over" in title else 0
    print(f"\n{title:42}", *(f"{name:>11}" for name in columns))
    for row, figures in rows.items():
        print(f"{row:42}", *(f"{figure:11,.{digits}f}" for figure in figures))


def main() -> None:
    parts = ["memory", "graphs", "calls", "time"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, default=sorted(TRACES.glob("*.csv")))
    parser.add_argument("--scale", type=int, default=8, help="multiplies every size")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--allocators", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--as-child", choices=SETTINGS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_child:
        traces = [Trace.load(path, arguments.scale) for path in arguments.traces]
        print(json.dumps(measure(arguments.as_child, traces, arguments.parts)))
        return
    results = {}
    for name in arguments.allocators:
        environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": SETTINGS[name]}
        command = [sys.executable, __file__, "--as-child", name, *sys.argv[1:]]
        results[name] = json.loads(subprocess.check_output(command, env=environment))
    for title in next(iter(results.values())):
        show(title, {name: tables[title] for name, tables in results.items()})


if __name__ == "__main__":
    main()
