"""One contender in a process of its own, which serves a request for each line of its input.

compare.py starts it with: ENGINE MODEL ALLOCATOR ONNX_FILE
"""

import ctypes
import json
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

import device_arena

Model = Callable[[np.ndarray], np.ndarray]


def open_torch(name: str, pool: device_arena.Pool | None) -> Model:
    import models
    import torch

    import device_arena.torch

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if pool:
        device_arena.torch.use(pool)
    model = models.make(name)
    return lambda request: model(torch.from_numpy(request)).numpy()


def open_onnxruntime(path: str, allocator: str, pool: device_arena.Pool | None) -> Model:
    import onnxruntime

    import device_arena.onnxruntime

    options, run = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
    options.intra_op_num_threads = 1
    # Without patterns, every contender has a lower peak.
    options.enable_mem_pattern = False
    options.enable_cpu_mem_arena = allocator.startswith("arena")
    if allocator == "arena, shrinking":
        run.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    if pool:
        device_arena.onnxruntime.use(pool, options)
    session = onnxruntime.InferenceSession(path, options)
    return lambda request: session.run(None, {"x": request}, run)[0]


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def give_back(allocator: str, pool: device_arena.Pool | None) -> None:
    """Makes the call that each allocator has for returning its free memory."""
    process = ctypes.CDLL(None)
    if pool:
        pool.trim()
    if allocator.startswith("tcmalloc"):
        process.MallocExtension_ReleaseFreeMemory()
    elif allocator.startswith("jemalloc"):
        process.mallctl(b"arena.4096.purge", None, None, None, ctypes.c_size_t(0))
    elif allocator.startswith("mimalloc"):
        process.mi_collect(True)
    else:
        process.malloc_trim(ctypes.c_size_t(0))


def main() -> None:
    engine, name, allocator, onnx_file = sys.argv[1:]
    idle = 1 if allocator == "pool, trim_after" else None
    pool = device_arena.Pool(trim_after=idle) if allocator.startswith("pool") else None
    if engine == "torch":
        model = open_torch(name, pool)
    else:
        model = open_onnxruntime(onnx_file, allocator, pool)
    random = np.random.default_rng(0)

    def serve(batch: int, size: int) -> dict[str, float]:
        if name == "bert":
            request = random.integers(0, 30_522, (batch, size))
        else:
            request = random.random((batch, 3, size, size), np.float32)
        wall, cpu = time.perf_counter(), time.process_time()
        output = model(request)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        return {"wall": wall, "cpu": cpu, "output": zlib.crc32(output.tobytes())}

    # What loading the model took is not the peak of serving it.
    serve(1, 32)
    give_back(allocator, pool)
    Path("/proc/self/clear_refs").write_text("5")
    print("{}", flush=True)
    for line in sys.stdin:
        if request := json.loads(line):
            print(json.dumps(serve(*request)), flush=True)
        else:
            figures = {"peak": resident("VmHWM"), "idle": resident("VmRSS")}
            give_back(allocator, pool)
            print(json.dumps(figures | {"trimmed": resident("VmRSS")}), flush=True)


if __name__ == "__main__":
    main()
