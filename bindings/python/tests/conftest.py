import os
import subprocess
import sys
import textwrap
from collections.abc import Callable

import pytest


@pytest.fixture(scope="session")
def run_python() -> Callable[..., str]:
    """Runs a program in a fresh interpreter, which must exit cleanly, and gives what it printed."""

    def run(program: str, **environment: str) -> str:
        command = [sys.executable, "-c", textwrap.dedent(program)]
        result = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
