"""`python -m device_arena`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import tokenizers
import transformers

LAUNCHER = [sys.executable, "-m", "device_arena"]


def launch(folder: Path, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    (folder / "program.py").write_text(textwrap.dedent(program))
    command = [*LAUNCHER, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("name", [["program.py"], ["-m", "program"]])
def test_a_program_runs_as_it_would_and_imports_no_engine(tmp_path: Path, name: list[str]) -> None:
    program = """
        import sys
        print(__name__, sys.argv, sys.path, {"numpy", "torch", "onnxruntime"} & set(sys.modules))
        sys.exit(7)
    """
    arguments = [*name, "--limit", "-m", "two words"]
    result = launch(tmp_path, program, "--limit=1MiB", "--trim-after", "2", *arguments)
    plain = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (7, plain.stdout.decode(), "")


def test_workers_get_a_pool_each_and_all_are_reported(tmp_path: Path) -> None:
    program = """
        import multiprocessing, subprocess, sys, numpy

        def work():
            kept = numpy.empty(5 << 20, "u1")
            try:
                numpy.empty(5 << 20, "u1")
            except MemoryError:
                print("refused", flush=True)

        if __name__ == "__main__":
            for method in ("spawn", "fork", "forkserver"):
                worker = multiprocessing.get_context(method).Process(target=work)
                worker.start(), worker.join()
            subprocess.run([sys.executable, "-c", "import program; program.work()"])
            work()
    """
    result = launch(
        tmp_path, program, "--limit", "8MiB", "--report", "--record=t.csv", "program.py"
    )
    assert result.stdout.split() == ["refused"] * 5, result.stderr
    assert len(re.findall(r"peaks of 5\.\d MiB live .*; 1 refused", result.stderr)) >= 3
    assert (tmp_path / "t.csv").read_text().count(f",{5 << 20}") == 1
    assert sum(f",{5 << 20}" in it.read_text() for it in tmp_path.glob("t.*.csv")) >= 2


def test_mapped_weights_count_and_so_do_sessions(tmp_path: Path) -> None:
    program = """
        import os, device_arena.torch, onnxruntime, pytest, torch
        weight = torch.frombuffer(bytearray(16 << 20), dtype=torch.float32)
        torch.save({"weight": weight[None]}, "w")
        layer = torch.nn.Linear(4 << 20, 1, bias=False, device="meta")
        with pytest.raises(torch.OutOfMemoryError):
            layer.load_state_dict(torch.load("w", mmap=True), assign=True)
        with pytest.raises(Exception, match="bad_alloc"):
            onnxruntime.InferenceSession(os.environ["MINILM_ONNX"])
    """
    result = launch(tmp_path, program, "--limit", "8MiB", "program.py")
    assert result.returncode == 0, result.stderr


def test_the_installations_own_sitecustomize_still_runs(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "sitecustomize.py").write_text("MARK = 7")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = launch(tmp_path, "import sitecustomize; print(sitecustomize.MARK)", "program.py")
    assert (result.stdout, result.stderr) == ("7\n", "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--limit", "1GiB"], "name a script"),
        (["--limit", "much", "program.py"], "much"),
        (["--device", "tpu", "program.py"], "not a device"),
        (["--trim-after", "0", "program.py"], "positive"),
        (["--record", "no/such.csv", "program.py"], "No such file"),
        (["--limt=1GiB", "program.py"], "--limt"),
    ],
)
def test_bad_options_say_why(tmp_path: Path, arguments: list[str], cause: str) -> None:
    result = launch(tmp_path, "print('ran')", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A chat model of 9 MiB."""
    folder = tmp_path_factory.mktemp("model")
    words = tokenizers.models.WordLevel({f"w{it}": it for it in range(8000)}, unk_token="w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template="{{ messages[-1].content }}", eos_token="w2"
    ).save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=8000, num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def test_the_limit_reaches_the_model_of_transformers_serve(
    checkpoint: Path, tmp_path: Path
) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = [Path(sys.executable).with_name("transformers"), "serve", checkpoint, "--device=cpu"]
    command = [*LAUNCHER, "--limit=16MiB", *serve, "--host=127.0.0.1", f"--port={port}"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(words: int) -> str:
        messages = [{"role": "user", "content": "w5 " * words}]
        body = json.dumps({"model": str(checkpoint), "messages": messages, "max_tokens": 2})
        address = f"http://127.0.0.1:{port}/v1/chat/completions"
        request = urllib.request.Request(
            address, body.encode(), {"Content-Type": "application/json"}
        )
        while server.poll() is None and time.monotonic() < end:
            try:
                with opener.open(request, timeout=200) as response:
                    return response.read().decode()
            except urllib.error.HTTPError as error:
                return error.read().decode()
            except urllib.error.URLError:
                time.sleep(0.2)
        raise AssertionError("the server has not started")

    end, log = time.monotonic() + 300, tmp_path / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, stderr=file, start_new_session=True) as server,
    ):
        try:
            assert "choices" in ask(3)
            assert "choices" not in ask(1900)
            refusal = re.search(r"CPU out of memory.* is live in (\d+) blocks", log.read_text())
            # Its 21 weights are among them.
            assert int(refusal[1]) > 21 + 10
            assert "choices" in ask(3)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
