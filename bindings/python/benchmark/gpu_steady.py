"""Steady serving at a limit: a pool beside PyTorch's own allocator and its expandable segments.

Usage: python bindings/python/benchmark/gpu_steady.py [--stand-in] [TRACE ...]

Each allocator has a process, and serves each trace twice before it is measured. On a GPU the figure
is the time of one pass in which every tensor is written. On the stand-in it is the driver calls.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from trace_replay import SETTINGS, TRACES, Trace

# Waits for the whole GPU, and the calls that take, map and return memory.
CALLS = {
    "waits": ["cuCtxSynchronize"],
    "created": ["cuMemCreate", "cuMemAlloc_v2"],
    "returned": ["cuMemRelease", "cuMemFree_v2"],
    "mapped": ["cuMemMap"],
    "access": ["cuMemSetAccess"],
    "unmapped": ["cuMemUnmap"],
    "events": ["cuEventRecord", "cuEventQuery"],
}
STAND_IN_MEMORY = 80 << 30

Figures = dict[str, float]


def count_calls(trace: Trace) -> Figures:
    import stand_in

    def counts() -> Figures:
        return {kind: sum(map(stand_in.count, names)) for kind, names in CALLS.items()}

    before = counts()
    trace.replay()
    return {kind: count - before[kind] for kind, count in counts().items()}


def time_pass(trace: Trace) -> Figures:
    def once() -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        trace.replay(write=True)
        torch.cuda.synchronize()
        return time.perf_counter() - started

    return {"ms": sorted(once() for _ in range(3))[1] * 1e3}


def measure(allocator: str, arguments: argparse.Namespace) -> dict[str, Figures]:
    """A trace that the allocator cannot serve within the limit has no figures."""
    if arguments.stand_in:
        import stand_in

        stand_in.set_option("memory", STAND_IN_MEMORY)
    memory = torch.cuda.get_device_properties(0).total_memory if allocator != "pool" else 0
    if allocator == "pool":
        import device_arena.torch

        pool = device_arena.Pool("cuda:0")
        device_arena.torch.use(pool)
    results: dict[str, Figures] = {}
    for path in arguments.traces:
        trace = Trace.load(path, arguments.scale)
        limit = int(trace.live_peak * arguments.limit)
        torch.cuda.empty_cache()
        if allocator == "pool":
            pool.set_limit(limit)
        else:
            torch.cuda.set_per_process_memory_fraction(limit / memory)
        try:
            trace.replay()
            trace.replay()
            results[trace.name] = (count_calls if arguments.stand_in else time_pass)(trace)
        except torch.OutOfMemoryError:
            results[trace.name] = {}
    return results


def show(allocator: str, results: dict[str, Figures], kinds: list[str]) -> None:
    print(f"\n{allocator:40}", *(f"{kind:>9}" for kind in kinds))
    served = [figures for figures in results.values() if figures]
    total = {kind: sum(figures[kind] for figures in served) for kind in kinds}
    for name, figures in (results | {f"all {len(served)} that were served": total}).items():
        cells = [f"{figures[kind]:9,.0f}" for kind in kinds] if figures else [f"{'refused':>9}"]
        print(f"{name:40}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, default=sorted(TRACES.glob("*.csv")))
    parser.add_argument("--scale", type=int, default=8, help="multiplies every size")
    parser.add_argument("--limit", type=float, default=1.05, help="over the live peak")
    parser.add_argument("--stand-in", action="store_true", help="count calls, and time nothing")
    parser.add_argument("--as-child", choices=SETTINGS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_child:
        print(json.dumps(measure(arguments.as_child, arguments)))
        return
    for name, setting in SETTINGS.items():
        environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}
        command = [sys.executable, __file__, "--as-child", name, *sys.argv[1:]]
        results = json.loads(subprocess.check_output(command, env=environment))
        show(name, results, list(CALLS) if arguments.stand_in else ["ms"])


if __name__ == "__main__":
    main()
