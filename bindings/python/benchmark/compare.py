"""Serves requests of varying size, with one outlier, on a pool and on other allocators.

Each contender has a process, and they take turns at each request, so that noise falls on all alike.
Each thus waits for seconds between its requests, and one that returns memory on a timer does so.

Needs torch, onnxruntime and onnx, and from Debian libtcmalloc-minimal4, libjemalloc2 and
libmimalloc2.0.
"""

import argparse
import contextlib
import ctypes.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

POOLS = ["pool", "pool, trim_after"]
LIBRARIES = {"tcmalloc": "tcmalloc_minimal", "jemalloc": "jemalloc", "mimalloc": "mimalloc"}
# The pool uses huge pages, so those of the others that can are also run with them.
HUGE_PAGES = {
    "glibc, huge pages": {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
    "jemalloc, huge pages": {"MALLOC_CONF": "thp:always"},
    "mimalloc, huge pages": {"MIMALLOC_LARGE_OS_PAGES": "1"},
}
CONTENDERS = {
    "torch": [*POOLS, "glibc", *LIBRARIES, *HUGE_PAGES],
    "onnxruntime": [*POOLS, "arena", "arena, shrinking", "glibc", *LIBRARIES, *HUGE_PAGES],
}
IDLE_SECONDS = 2
MIB = 1 << 20

Figures = dict[str, float]


def requests(model: str, count: int) -> list[tuple[int, int]]:
    """Each is a batch size, and a length in tokens or a side in pixels."""
    rng = random.Random(0)
    if model == "bert":
        sizes, outlier = [(rng.randint(1, 4), rng.randint(16, 128)) for _ in range(count)], (6, 512)
    else:
        sizes, outlier = [(rng.randint(1, 2), 224) for _ in range(count)], (8, 224)
    sizes[count // 2] = outlier
    return sizes


def export(name: str, path: Path) -> None:
    import models
    import torch

    example = torch.zeros(1, 8).long() if name == "bert" else torch.zeros(1, 3, 32, 32)
    axes = {0: "batch", 1: "length"} if name == "bert" else {0: "batch", 2: "rows", 3: "columns"}
    torch.onnx.export(
        models.make(name), example, path, input_names=["x"], dynamic_axes={"x": axes}, dynamo=False
    )


def start(engine: str, model: str, allocator: str, onnx_file: Path) -> subprocess.Popen[str]:
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | HUGE_PAGES.get(allocator, {})
    if library := LIBRARIES.get(allocator.partition(",")[0]):
        environment["LD_PRELOAD"] = ctypes.util.find_library(library) or sys.exit(f"no {library}")
    server = Path(__file__).with_name("serve.py")
    command = [sys.executable, server, engine, model, allocator, onnx_file]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def ask(server: subprocess.Popen[str], request: tuple[int, ...]) -> Figures:
    print(json.dumps(request), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def run(engine: str, model: str, names: list[str], count: int, onnx: Path) -> dict[str, Figures]:
    totals = {name: {"wall": 0.0, "cpu": 0.0} for name in names}
    with contextlib.ExitStack() as stack:
        servers = {}
        for name in names:
            servers[name] = stack.enter_context(start(engine, model, name, onnx))
            json.loads(servers[name].stdout.readline())
        for request in requests(model, count):
            answers = {
                name: ask(servers[name], request) for name in random.sample(names, len(names))
            }
            if len({answer["output"] for answer in answers.values()}) > 1:
                sys.exit(f"the outputs differ: {answers}")
            for name, answer in answers.items():
                totals[name] = {
                    clock: total + answer[clock] for clock, total in totals[name].items()
                }
        time.sleep(IDLE_SECONDS)
        return {name: totals[name] | ask(servers[name], ()) for name in names}


def spread(values: list[float], digits: int) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def show(runs: dict[str, list[Figures]]) -> None:
    print("| allocator | CPU, s | wall, s | peak, MiB | idle, MiB | after its trim call, MiB |")
    print("| --- " * 6 + "|")
    for name, figures in runs.items():
        times = [spread([it[key] for it in figures], 2) for key in ("cpu", "wall")]
        sizes = [
            spread([it[key] / MIB for it in figures], 0) for key in ("peak", "idle", "trimmed")
        ]
        print(f"| {' | '.join([name, *times, *sizes])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=CONTENDERS)
    parser.add_argument("model", choices=["resnet50", "bert"])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--requests", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS["onnxruntime"], metavar="ALLOCATOR")
    arguments = parser.parse_args()
    if min(arguments.runs, arguments.requests) < 1:
        parser.error("there must be a run and a request")
    engine, model = arguments.engine, arguments.model
    names = [name for name in CONTENDERS[engine] if name in (arguments.only or [name])]
    runs = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        onnx = Path(scratch) / "model.onnx"
        if engine == "onnxruntime":
            export(model, onnx)
        for _ in range(arguments.runs):
            for name, figures in run(engine, model, names, arguments.requests, onnx).items():
                runs[name].append(figures)
    show(runs)


if __name__ == "__main__":
    main()
