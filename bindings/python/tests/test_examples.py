"""The manual's service and the example, on SmolLM2, which they download."""

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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


def test_the_chat_service_queues_its_requests_and_refuses_a_large_one() -> None:
    # Beside the weights, there is room for two requests.
    options = ["--port=0", "--limit=400MiB", "--each=56MiB", "--tokens=8"]
    command = [sys.executable, PACKAGE / "examples/chat_service.py", *options]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(text: str) -> str:
        body = {"user": "ada", "messages": [{"role": "user", "content": text}]}
        with opener.open(address, json.dumps(body).encode(), timeout=200) as response:
            return response.read().decode()

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
        try:
            address = service.stdout.readline().strip()
            with pytest.raises(urllib.error.HTTPError, match="413"):
                ask("Why? " * 4000)
            with ThreadPoolExecutor(4) as threads:
                replies = list(threads.map(ask, ["What is the capital of France?"] * 4))
            assert all("Paris" in reply for reply in replies)
            with opener.open(address) as response:
                report = response.read().decode()
            assert re.search(r'^25\d\.\d MiB .* "weights"$', report, re.MULTILINE)
            assert int(re.search(r" hit_tokens=(\d+)", report)[1]) >= 64
        finally:
            service.kill()
