"""Trains a small decoder or generates with it, on PyTorch's allocator and then on a pool.

Fails unless the results agree. Prints each one's time and the most memory that it held.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

WORDS, WIDTH, HEADS, LAYERS, CONTEXT = 4096, 512, 8, 2, 128
STEPS = 20


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        # The keys and the values of up to eight sequences.
        self.register_buffer("cache", torch.zeros(2, 8, HEADS, CONTEXT, WIDTH // HEADS))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        batch, length, _ = x.shape
        parts = self.project(self.norm(x)).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        queries, pairs = parts[0], parts[1:]
        places = torch.arange(CONTEXT, device=x.device)
        if not self.training:
            pairs = torch.where((places == positions)[:, None], pairs, self.cache[:, :batch])
            self.cache[:, :batch] = pairs
        scores = queries @ pairs[0].mT / 8
        weights = scores.masked_fill(places > positions[:, None], -torch.inf).softmax(-1)
        x = x + (weights @ pairs[1]).transpose(1, 2).flatten(2)
        return x + self.feed(x)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.output = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.words(tokens)
        for layer in self.layers:
            x = layer(x, positions)
        return self.output(x)


def captured(step: Callable[[], Tensor], pool: object = None) -> Callable[[], Tensor]:
    """Warms `step` up on a side stream, and captures it."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, pool=pool):
        output = step()
    return lambda: graph.replay() or output


def train(model: nn.Module, *, graphs: bool) -> list[float]:
    """The loss at each step. Batches are uploaded on a second stream."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, capturable=True)
    tokens, positions = torch.zeros(8, CONTEXT + 1).long().cuda(), torch.arange(CONTEXT).cuda()

    def step() -> Tensor:
        optimizer.zero_grad()
        logits = model(tokens[:, :-1], positions)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    run, uploads, losses = captured(step) if graphs else step, torch.cuda.Stream(), []
    for _ in range(STEPS):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.cuda.stream(uploads):
            batch = torch.randint(64, tokens.shape).pin_memory().cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(uploads)
        batch.record_stream(torch.cuda.current_stream())
        tokens.copy_(batch)
        losses.append(run().clone())
    return torch.stack(losses).tolist()


@torch.no_grad()
def generate(model: nn.Module, *, graphs: bool) -> list[float]:
    """The best logit of each token, at two batch sizes whose graphs share their memory."""
    model.eval()
    tokens, position = torch.zeros(8, 1).long().cuda(), torch.zeros(1).long().cuda()
    steps = {size: lambda size=size: model(tokens[:size], position) for size in (8, 2)}
    if graphs:
        pool = torch.cuda.graph_pool_handle()
        steps = {size: captured(step, pool) for size, step in steps.items()}
    best = []
    for size in (8, 2, 8):
        tokens.copy_(torch.randint(WORDS, tokens.shape))
        for at in range(STEPS):
            torch.compiler.cudagraph_mark_step_begin()
            position.fill_(at)
            logits, tokens[:size] = steps[size]().max(-1)
            best.append(logits.flatten())
    return torch.cat(best).tolist()


def measure(arguments: argparse.Namespace) -> dict[str, object]:
    if arguments.as_child == "pool":
        import device_arena.torch

        device_arena.torch.use(device_arena.Pool("cuda:0"))
    torch.manual_seed(0)
    model = Decoder().cuda()
    if arguments.way == "compile":
        options = {"backend": "cudagraphs"} if arguments.stand_in else {"mode": "reduce-overhead"}
        model = torch.compile(model, dynamic=False, **options)
    work = {"train": train, "generate": generate}[arguments.work]
    results = work(model, graphs=arguments.way == "graphs")
    started = time.perf_counter()
    results += work(model, graphs=arguments.way == "graphs")
    seconds = time.perf_counter() - started
    return {"results": results, "seconds": seconds, "held": torch.cuda.max_memory_reserved()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["train", "generate"])
    parser.add_argument("way", choices=["eager", "graphs", "compile"])
    parser.add_argument(
        "--stand-in", action="store_true", help="no kernel computes: only check that it all runs"
    )
    parser.add_argument("--as-child", choices=["pytorch", "pool"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_child:
        print(json.dumps(measure(arguments)))
        return
    results, summary = [], []
    for allocator in ("pytorch", "pool"):
        output = subprocess.check_output(
            [sys.executable, __file__, "--as-child", allocator, *sys.argv[1:]]
        )
        figures = json.loads(output.splitlines()[-1])
        results.append(torch.tensor(figures["results"]))
        summary.append(f"{allocator} {figures['seconds']:.2f} s, {figures['held'] >> 20} MiB")
    if not arguments.stand_in:
        # Some kernels add in an order that varies from run to run.
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
        summary.append("identical" if torch.equal(*results) else "equal to 0.1%")
    print("; ".join(summary))


if __name__ == "__main__":
    main()
