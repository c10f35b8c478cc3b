"""Runs each test on a pool or on PyTorch's own allocator, so that PyTorch says what is right.

The tests run on a GPU, and on the stand-ins of tests/cuda. There only copies and fills have an
effect, and a stream's work waits until something waits for it.
"""

import gc
import importlib.util
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator

import pytest
import torch

USE_POOL = """
import device_arena.torch
pool = device_arena.Pool("cuda:0")
device_arena.torch.use(pool)
"""
STAND_IN = importlib.import_module("stand_in") if importlib.util.find_spec("stand_in") else None


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--allocator", choices=["pool", "pytorch"], default="pool")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "pool: what a pool adds to PyTorch's behaviour, or lacks")
    config.addinivalue_line("markers", "two_gpus: needs a second GPU")
    config.addinivalue_line("markers", "stand_in: needs the stand-in driver's counts")
    config.opening = USE_POOL if config.getoption("allocator") == "pool" else ""
    config.names = {}
    exec(config.opening, config.names)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.opening:
        items[:] = [item for item in items if not item.get_closest_marker("pool")]


@pytest.fixture
def pool(pytestconfig: pytest.Config) -> object:
    return pytestconfig.names["pool"]


@pytest.fixture(autouse=True)
def empty_gpu() -> Iterator[None]:
    """Each test starts with no memory held, breaks no rule of the driver, and has no race."""
    # A test that has failed must not keep its tensors.
    sys.last_value = sys.last_traceback = sys.last_exc = None
    gc.collect()
    torch.cuda.init()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.memory_reserved() == 0
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.memory._record_memory_history(None)
    torch.cuda.synchronize()
    assert not STAND_IN or STAND_IN.misuse() + STAND_IN.races() == ""


@pytest.fixture
def run_python(pytestconfig: pytest.Config) -> Callable[[str], str]:
    """Runs a program on the same allocator in a fresh interpreter, and gives what it printed."""

    def run(program: str) -> str:
        command = [sys.executable, "-c", pytestconfig.opening + textwrap.dedent(program)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
