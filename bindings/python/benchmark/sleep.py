"""A model's cycle of sleep and wake on the CPU, beside a plain copy and beside loading it again.

The plain copy moves the same bytes to new memory and back, and frees each source. All take turns,
so that noise falls on them alike.
"""

import argparse
import re
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy
import torch
import transformers

import device_arena.torch


def resident() -> int:
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--folder", default=tempfile.gettempdir())
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    pool = device_arena.Pool()
    device_arena.torch.use(pool)
    host, file = device_arena.Pool(), device_arena.Pool(f"file:{options.folder}")

    def load() -> tuple[device_arena.Pool, torch.nn.Module]:
        with pool.child() as child:
            load = transformers.AutoModelForCausalLM.from_pretrained
            return child, load(options.model, dtype=options.dtype)

    child, model = load()
    prompt, size = torch.tensor([[1, 2, 3]]), child.stats().live_bytes
    expected = model(prompt).logits.detach()
    plain = [numpy.ones(size, numpy.uint8)]

    # Each gives its memory up, yields, and gets it again.
    def copy() -> object:
        plain[0] = plain[0].copy()
        yield
        plain[0] = plain[0].copy()

    def copy_to_file() -> object:
        with tempfile.TemporaryFile(dir=options.folder) as saved:
            plain.pop().tofile(saved)
            yield
            saved.seek(0)
            plain.append(numpy.fromfile(saved, numpy.uint8))

    def sleep(to: device_arena.Pool) -> object:
        child.sleep(to)
        yield
        child.wake()

    def reload() -> object:
        nonlocal child, model
        child = model = None
        pool.trim()
        yield
        child, model = load()

    ways = {
        "a plain copy, there and back": copy,
        "sleep in a pool on the CPU": lambda: sleep(host),
        "a plain copy to a file, and back": copy_to_file,
        "sleep in a file": lambda: sleep(file),
        "drop it, and load it again": reload,
    }
    figures = defaultdict(list)
    for _ in range(options.rounds):
        for name, way in ways.items():
            pool.trim()
            before, wall, cpu = resident(), time.perf_counter(), time.process_time()
            [freed] = [before - resident() for _ in way()]
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            figures[name].append((1000 * wall, 1000 * cpu, freed))
            assert torch.equal(model(prompt).logits, expected)

    print(f"{size >> 20} MiB of weights; medians of {options.rounds}\n")
    print("| | ms | CPU ms | resident MiB freed meanwhile |\n| --- | --- | --- | --- |")
    for name, rounds in figures.items():
        cells = (f"{statistics.median(it):.0f}" for it in zip(*rounds, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
