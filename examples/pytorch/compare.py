"""Runs a transformer over requests of changing length, on PyTorch's allocator and on a pool.

NOT YET RUN ON A GPU. `scripts/gpu-check` builds the shim and runs this.

Usage: python compare.py PATH/libshim.so
"""

import argparse
import ctypes
import hashlib
import json
import os
import random
import subprocess
import sys
import time
from typing import TypedDict

import torch

WIDTH = 768
REQUESTS = 60


class Figures(TypedDict):
    outputs: str
    seconds: float
    peak: int


def serve(shim: str | None) -> Figures:
    """Serves every request in this process, which must not have used CUDA yet."""
    if shim:
        allocator = torch.cuda.memory.CUDAPluggableAllocator(shim, "shim_alloc", "shim_free")
        record_stream = ctypes.cast(ctypes.CDLL(shim).shim_record_stream, ctypes.c_void_p)
        allocator.allocator().set_record_stream_fn(record_stream.value)
        torch.cuda.memory.change_current_allocator(allocator)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).cuda().eval()

    lengths = random.Random(0)
    shapes = [(lengths.randint(1, 16), lengths.randint(16, 512)) for _ in range(REQUESTS)]
    shapes[REQUESTS // 2] = (16, 2048)
    outputs, seconds = hashlib.sha256(), 0.0
    with torch.inference_mode():
        model(torch.zeros(1, 16, WIDTH).cuda())  # Loads the kernels, outside the timing.
        for batch, length in shapes:
            request = torch.randn(batch, length, WIDTH)
            started = time.perf_counter()
            result = model(request.cuda()).contiguous().cpu()
            seconds += time.perf_counter() - started
            outputs.update(ctypes.string_at(result.data_ptr(), result.nbytes))

    if shim:
        held_peak = ctypes.CDLL(shim).shim_held_peak
        held_peak.restype = ctypes.c_size_t
        peak = held_peak(0)
    else:
        peak = torch.cuda.max_memory_reserved()
    return {"outputs": outputs.hexdigest(), "seconds": seconds, "peak": peak}


def in_own_process(shim: str, allocator: str) -> Figures:
    command = [sys.executable, __file__, shim, "--only", allocator]
    environment = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    figures: Figures = json.loads(subprocess.check_output(command, env=environment))
    print(f"{allocator:8}{figures['seconds']:8.3f} s{figures['peak'] / 2**20:10.1f} MiB at most")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shim", type=os.path.abspath)
    parser.add_argument("--only", choices=["pytorch", "pool"])
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(serve(arguments.shim if arguments.only == "pool" else None)))
        return
    own, pool = (in_own_process(arguments.shim, name) for name in ("pytorch", "pool"))
    if own["outputs"] != pool["outputs"]:
        sys.exit("the outputs differ")
    print("the outputs are identical")


if __name__ == "__main__":
    main()
