"""A cycle of sleep and wake on a GPU, beside `.cpu()` and `.cuda()`. A graph replays after each.

Usage: python bindings/python/benchmark/gpu_sleep.py [--stand-in]

On a GPU it times 16 GiB, or as much as fits. On the stand-in it counts driver calls for 128 MiB.
"""

import os
import sys
import time
from collections.abc import Callable

import torch
from gpu_steady import CALLS

import device_arena.torch

GIB, TENSORS = 1 << 30, 64
KINDS = {name: CALLS[name] for name in ("waits", "created", "returned", "mapped", "unmapped")}


def main() -> None:
    is_stand_in = "--stand-in" in sys.argv
    pool = device_arena.Pool("cuda:0")
    device_arena.torch.use(pool)
    host_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    fits = min(16 * GIB, torch.cuda.mem_get_info()[0] * 3 // 4, host_memory // 3)
    each = (GIB // 8 if is_stand_in else fits) // TENSORS

    def counts() -> list[float]:
        if not is_stand_in:
            torch.cuda.synchronize()
            return [time.perf_counter() * 1000]
        import stand_in

        return [stand_in.count("calls"), *(sum(map(stand_in.count, it)) for it in KINDS.values())]

    def measure(name: str, work: Callable[[], object]) -> None:
        before = counts()
        work()
        cells = [f"{now - then:.0f}" for now, then in zip(counts(), before, strict=True)]
        print(f"| {name} | {pool.stats().held_bytes >> 20} | {' | '.join(cells)} |")

    graph, marks = torch.cuda.CUDAGraph(), torch.arange(TENSORS, dtype=torch.uint8)
    with pool.child() as child:
        weights = [mark.repeat(each).cuda() for mark in marks]
        with torch.cuda.graph(graph):
            output = torch.empty(TENSORS, dtype=torch.uint8, device="cuda")
            for at, weight in enumerate(weights):
                output[at : at + 1].copy_(weight[-1:])
    del weight

    columns = ["driver calls", *KINDS] if is_stand_in else ["ms"]
    print(f"| | MiB held afterwards | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 2)}|")
    for device in "cpu", "pinned:0":
        capacity = None if device == "cpu" else each * TENSORS + GIB // 16
        host = device_arena.Pool(device, capacity=capacity)
        output.copy_(torch.zeros_like(marks))
        measure(f"sleep in {device}", lambda host=host: child.sleep(host))
        saved = host.stats().live_bytes
        measure("wake", child.wake)
        graph.replay()
        assert output.cpu().equal(marks)
    del host, graph

    def move(device: str) -> None:
        for at in range(TENSORS):
            weights[at] = weights[at].to(device)
        torch.cuda.empty_cache()

    measure("`.cpu()`", lambda: move("cpu"))
    measure("`.cuda()`", lambda: move("cuda"))
    print(f"{saved >> 20} MiB saved in each cycle, and the graph replayed after it")


if __name__ == "__main__":
    main()
