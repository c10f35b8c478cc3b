"""The manual's programs and the examples, on SmolLM2, which they download."""

import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

PACKAGE = Path(__file__).parents[1]


def test_the_manuals_service_gives_the_tokens_of_generate(run_python: Callable[..., str]) -> None:
    manual = (PACKAGE / "../../docs/python-service.md").read_text()
    program = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    check = """
assert output.tolist() == model.generate(**inputs, max_new_tokens=8).tolist()
assert pool.stats().live_bytes > sum(weight.nbytes for weight in model.parameters())
assert model.lm_head.weight is model.model.embed_tokens.weight
"""
    hit_tokens, live_peak = map(int, run_python(program + check).split())
    assert hit_tokens == 240
    assert 0 < live_peak < 256 << 20


def test_the_manuals_pipeline_gets_hits(run_python: Callable[..., str]) -> None:
    manual = (PACKAGE / "../../docs/python-service.md").read_text()
    [program] = (
        it for it in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "pipeline" in it
    )
    assert run_python(program + "print(cache.stats().plain_reasons)") == "{}\n"


def test_two_models_take_turns_under_a_limit_that_fits_one(tmp_path: Path) -> None:
    command = [sys.executable, PACKAGE / "examples/two_models.py", f"--folder={tmp_path}"]
    *replies, last = subprocess.check_output(command, text=True, timeout=300).splitlines()
    assert len(replies) == 4
    assert "Paris" in replies[0]
    both, held = map(int, re.findall(r"\d+", last))
    assert held <= 400 < both


@pytest.fixture(scope="module")
def chat() -> Iterator[httpx2.Client]:
    # Beside the weights, there is room for two requests.
    options = ["--port=0", "--limit=400MiB", "--each=56MiB"]
    command = [sys.executable, PACKAGE / "examples/chat_service.py", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
        try:
            address = service.stdout.readline().strip()
            with httpx2.Client(base_url=address, timeout=200, trust_env=False) as client:
                yield client
        finally:
            service.kill()


def question(text: str, tokens: int = 8) -> dict[str, object]:
    return {"user": "ada", "messages": [{"role": "user", "content": text}], "max_tokens": tokens}


def metrics(chat: httpx2.Client) -> dict[str, int]:
    lines = chat.get("/metrics").text.splitlines()
    return {name: int(value) for name, value in (it.split() for it in lines if it[0] != "#")}


def reach(chat: httpx2.Client, **wanted: int) -> dict[str, int]:
    end = time.monotonic() + 120
    while not wanted.items() <= (now := metrics(chat)).items():
        assert time.monotonic() < end, now
        time.sleep(0.05)
    return now


def test_the_chat_service_queues_its_requests_and_refuses_a_large_one(chat: httpx2.Client) -> None:
    assert chat.post("/chat", json=question("Why? " * 4000)).status_code == 413
    assert chat.post("/chat", json={"user": "ada", "messages": []}).status_code == 422
    body = question("What is the capital of France?")
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda _: chat.post("/chat", json=body).text, range(4)))
    assert all("Paris" in reply for reply in replies)
    figures = metrics(chat)
    assert figures["prefix_hit_tokens_total"] >= 64
    assert 256 << 20 < figures["pool_live_bytes"] <= figures["pool_held_bytes"] <= 400 << 20


def test_a_client_that_leaves_frees_its_room_or_its_place(chat: httpx2.Client) -> None:
    idle = reach(chat, requests_running=0)
    body = question("Write a very long story about a dragon, in ten chapters.", 1000)
    with contextlib.ExitStack() as streams:
        for _ in range(2):
            streams.enter_context(chat.stream("POST", "/chat", json=body))
        with ThreadPoolExecutor(1) as threads:
            third = threads.submit(chat.post, "/chat", json=body, timeout=2)
            reach(chat, requests_running=2, requests_waiting=1)
        assert isinstance(third.exception(), httpx2.ReadTimeout)
        reach(chat, requests_running=2, requests_waiting=0)
    after = reach(chat, requests_running=0, pool_available_bytes=idle["pool_available_bytes"])
    assert after["requests_abandoned_total"] == idle["requests_abandoned_total"] + 2
