"""What the limit does not cover: the peak of resident memory that work adds outside the pool.

Each case has a process. Needs transformers.
"""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import device_arena.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ELEMENTS = 1 << 24


def on_64_mib(operator: Callable[[torch.Tensor], object]) -> Callable[[], object]:
    data = torch.rand(ELEMENTS)
    return lambda: operator(data)


def tokenizing() -> Callable[[], object]:
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(MODEL), "A word. " * (1 << 17)
    return lambda: tokenizer(text, verbose=False)


def loading() -> Callable[[], object]:
    load = transformers.AutoTokenizer.from_pretrained
    return lambda: load(MODEL)


def recording() -> Callable[[], object]:
    def record() -> None:
        with pool.record("/dev/null"):
            for _ in range(4_000_000):
                torch.empty(1)

    return record


CASES = {
    "topk of 64 MiB": lambda: on_64_mib(lambda it: it.topk(10)),
    "sort of 64 MiB": lambda: on_64_mib(torch.sort),
    "FFT of 64 MiB": lambda: on_64_mib(torch.fft.rfft),
    "loading a tokenizer": loading,
    "tokenizing 1 MiB of text": tokenizing,
    "recording 4,000,000 blocks": recording,
}
pool = device_arena.Pool()


def status(name: str) -> int:
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(case: str) -> str:
    device_arena.torch.use(pool)
    work = CASES[case]()
    # The pool gets resident pages for all that it will serve, so that any growth is outside it.
    torch.ones(8 * ELEMENTS)
    held = pool.stats().held_bytes
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    assert pool.stats().held_bytes == held
    return f"| {case} | {(status('VmHWM') - before) >> 20} MiB |"


if __name__ == "__main__":
    print(f"Importing PyTorch and transformers: {status('VmRSS') >> 20} MiB")
    for case in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(measure, case).result(), flush=True)
