"""A chat of many users after one system prompt: `PrefixCache` beside what transformers has.

Each contender has a process, and they take turns at each request, so that noise falls on all alike.
The users first ask one at a time, and then all at once. Needs transformers and psutil.
"""

import argparse
import multiprocessing
import random
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

import device_arena.torch
import device_arena.transformers

CONTENDERS = ["generate", "continuous batching", "PrefixCache"]
PAGE_TOKENS = 16

Reply = list[tuple[int, float]]
"""Each token, and when it came."""

answer: Callable[[list[int]], Reply]
at_end: list[Callable[[], object]] = []


class Clock(list):
    def put(self, tokens: torch.Tensor) -> None:
        self.append((int(tokens.flatten()[-1]), time.perf_counter()))

    def end(self) -> None:
        del self[0]


def start(contender: str, options: argparse.Namespace) -> None:
    global answer
    if options.cpu_time:
        # Continuous batching reads this clock too.
        time.perf_counter = time.process_time
    transformers.logging.disable_progress_bar()
    if contender == "PrefixCache":
        pool = device_arena.Pool(limit="80%")
        device_arena.torch.use(pool)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    model.generation_config.eos_token_id = None
    config = transformers.GenerationConfig(max_new_tokens=options.reply, do_sample=False)
    generate = model.generate
    if contender == "PrefixCache":
        device_arena.torch.adopt(model)
        generate = device_arena.transformers.PrefixCache(pool, model).generate

    def by_generate(prompt: list[int]) -> Reply:
        ids, clock = torch.tensor([prompt]), Clock()
        generate(ids, config, attention_mask=torch.ones_like(ids), streamer=clock)
        return list(clock)

    def by_batching(prompt: list[int]) -> Reply:
        request = manager.add_request(prompt, record_timestamps=True)
        *_, output = manager.request_id_iter(request)
        return list(zip(output.generated_tokens, output.timestamps, strict=True))

    answer = by_generate
    if contender == "continuous batching":
        # It gets pages as small as ours, and twice the room that the chats need.
        each = (options.turns + 1) * (options.question + options.reply) + PAGE_TOKENS
        blocks = 2 * (options.system + options.users * each) // PAGE_TOKENS
        sizes = transformers.ContinuousBatchingConfig(
            page_size=PAGE_TOKENS, num_blocks=blocks, max_batch_tokens=512
        )
        manager, answer = model.init_continuous_batching(config, sizes), by_batching
        manager.start()
        at_end.append(manager.stop)


def stop() -> None:
    for work in at_end:
        work()


def serve(prompts: list[list[int]]) -> tuple[float, list[Reply]]:
    began = time.perf_counter()
    if len(prompts) == 1:
        return began, [answer(prompts[0])]
    with ThreadPoolExecutor(len(prompts)) as threads:
        return began, list(threads.map(answer, prompts))


def resident() -> list[int]:
    """Now and at its peak, in MiB."""
    status = Path("/proc/self/status").read_text()
    return [int(re.search(rf"{name}:\s+(\d+)", status)[1]) >> 10 for name in ("VmRSS", "VmHWM")]


def spread(values: list[float]) -> str:
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median:.1f} ({low:.1f} to {high:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    for name, default in {
        "users": 6,
        "turns": 2,
        "system": 1000,
        "question": 12,
        "reply": 24,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, choose = parser.parse_args(), random.Random(0)

    def text(length: int) -> list[int]:
        return choose.choices(range(100, 20_000), k=length)

    spawn = multiprocessing.get_context("spawn")
    workers = {it: ProcessPoolExecutor(1, spawn, start, (it, options)) for it in CONTENDERS}
    system, figures = text(options.system), {it: defaultdict(list) for it in CONTENDERS}
    for worker in workers.values():
        worker.submit(serve, [system + text(options.question)]).result()
    chats = [list(system) for _ in range(options.users)]
    for chat in chats * options.turns:
        chat += text(options.question)
        replies = {}
        for name, worker in workers.items():
            began, [reply] = worker.submit(serve, [chat]).result()
            replies[name], times = zip(*reply, strict=True)
            figures[name]["first"].append(1000 * (times[0] - began))
            figures[name]["decoding"].append((len(times) - 1) / (times[-1] - times[0]))
            figures[name]["same"].append(replies[name] == replies["generate"])
        chat += replies["generate"]

    print(
        "| | first token, ms | decoding, tokens/s | same replies | resident MiB | its peak |",
        end="",
    )
    print(" all at once, tokens/s | peak MiB then |\n" + "| --- " * 8 + "|")
    prompts = [chat + text(options.question) for chat in chats]
    for name, worker in workers.items():
        own, (now, peak) = figures[name], worker.submit(resident).result()
        began, replies = worker.submit(serve, prompts).result()
        together = sum(map(len, replies)) / (max(reply[-1][1] for reply in replies) - began)
        print(
            f"| {name} | {spread(own['first'])} | {spread(own['decoding'])} "
            f"| {sum(own['same'])} of {len(own['same'])} | {now} | {peak} "
            f"| {together:.1f} | {worker.submit(resident).result()[1]} |"
        )
        worker.submit(stop).result()
        worker.shutdown()


if __name__ == "__main__":
    main()
