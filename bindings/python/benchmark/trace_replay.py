"""Allocation traces as PyTorch's CUDA tensors, and the allocators that are compared on them."""

import csv
import dataclasses
import functools
from pathlib import Path

import torch

TRACES = Path(__file__).parents[3] / "benches/traces"
SETTINGS = {"pool": "", "default": "", "expandable": "expandable_segments:True"}


@dataclasses.dataclass
class Trace:
    name: str
    # Each is a block's number and its size, or 0 to free it.
    steps: list[tuple[int, int]]
    live_peak: int

    @classmethod
    def load(cls, path: Path, scale: int) -> "Trace":
        events = []
        with path.open(newline="") as file:
            for number, row in enumerate(csv.DictReader(file)):
                size = int(row["size"]) * scale
                events += [(int(row["lower"]), size, number), (int(row["upper"]), -size, number)]
        events.sort()
        live = peak = 0
        for _, change, _ in events:
            live += change
            peak = max(peak, live)
        return cls(path.stem, [(number, max(change, 0)) for _, change, number in events], peak)

    def replay(self, *, write: bool = False) -> None:
        empty = functools.partial(torch.empty, dtype=torch.uint8, device=torch.device("cuda", 0))
        live = {}
        for number, size in self.steps:
            if size:
                live[number] = empty(size).zero_() if write else empty(size)
            else:
                live.pop(number, None)
