"""Writes a memory snapshot of two training steps, and prints what PyTorch's allocator counted.

    record_snapshot.py FILE [--late] [--max-entries N] [--second-gpu] [--short-paths]

It needs a GPU, or tests/cuda/runtime/run. The figures are one JSON object, for the first GPU.
"""

import argparse
import json
import os
import pickle

import torch


def train(model: torch.nn.Module, rows: int) -> None:
    model(torch.zeros(rows, 700, device="cuda")).sum().backward()
    model.zero_grad()


def shorten_paths(path: str) -> None:
    with open(path, "rb") as file:
        snapshot = pickle.load(file)
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    events = [event for history in snapshot["device_traces"] for event in history]
    for entry in snapshot["segments"] + blocks + events:
        for frame in entry.get("frames", []):
            frame["filename"] = os.path.basename(frame["filename"])
    with open(path, "wb") as file:
        pickle.dump(snapshot, file)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("file")
    parser.add_argument("--late", action="store_true", help="start after the weights are loaded")
    parser.add_argument("--max-entries", type=int, default=100_000, help="0 for no history")
    parser.add_argument("--second-gpu", action="store_true")
    parser.add_argument("--short-paths", action="store_true", help="name no folders in stacks")
    options = parser.parse_args()

    def start() -> None:
        if entries := options.max_entries:
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=entries)

    if not options.late:
        start()
    layers = [torch.nn.Linear(700, 3000), torch.nn.ReLU(), torch.nn.Linear(3000, 10)]
    model = torch.nn.Sequential(*layers).cuda()
    early = torch.zeros(1_000_003, device="cuda")
    if options.late:
        start()
    train(model, 50)
    train(model, 4000)

    # This block's free is completed only after another stream is done with it.
    early.record_stream(torch.cuda.Stream())
    del early
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    train(model, 20)
    other = torch.zeros(1234, device="cuda:1") if options.second_gpu else None

    torch.cuda.memory._dump_snapshot(options.file)
    del other
    if options.short_paths:
        shorten_paths(options.file)
    stats = torch.cuda.memory_stats(0)
    figures = {
        "blocks": stats["allocation.all.allocated"],
        "live_peak": stats["requested_bytes.all.peak"],
        "live_at_end": stats["requested_bytes.all.current"],
        "pytorch_reserved": stats["reserved_bytes.all.peak"],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
