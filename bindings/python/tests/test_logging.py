"""The library's warnings, in `logging`. Each test has an interpreter of its own."""

import re
import subprocess
import sys
import textwrap
from collections.abc import Callable

PRELUDE = """
import atexit, ctypes, logging, os, sys, threading, time
import device_arena
from device_arena._library import NATIVE

pool = device_arena.Pool(limit="1MiB", capacity="64MiB")
# Calls through this keep the GIL.
library = ctypes.PyDLL(str(NATIVE / "libdevice_arena.so"))

def ask_too_much(mib=2):
    sizes = ctypes.c_size_t(mib << 20), ctypes.c_size_t(0)
    assert library.da_pool_alloc(pool._handle, *sizes, ctypes.byref(ctypes.c_void_p())) == 3

def listen():
    logging.basicConfig(stream=sys.stdout, format="%(name)s %(levelname)s %(message)s")
"""


def program(text: str) -> str:
    return PRELUDE + textwrap.dedent(text)


def test_a_warning_is_logged_while_the_main_thread_waits(run_python: Callable[..., str]) -> None:
    text = """
    listen()
    heard = threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: heard.set()
    logging.getLogger().addHandler(handler)
    pool.set_limit("1GiB")
    assert heard.wait(60)
    """
    [line] = run_python(program(text)).splitlines()
    assert line.startswith("device_arena WARNING the limit cannot be reached")


def test_nothing_is_printed_unless_logging_is_set_up() -> None:
    command = [sys.executable, "-c", program("ask_too_much()")]
    result = subprocess.run(command, capture_output=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_a_worker_warns_while_its_waiter_has_the_gil(run_python: Callable[..., str]) -> None:
    text = """
    import subprocess, tempfile
    source = '''
    #include <pthread.h>
    #include "device_arena.h"
    static void *work(void *pool) {
        void *block;
        da_pool_alloc(pool, 2 << 20, 0, &block);
        return NULL;
    }
    void run_operator(void *pool) {
        pthread_t worker;
        pthread_create(&worker, NULL, work, pool);
        pthread_join(worker, NULL);
    }
    '''
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/operator.so"
        linked = [f"-I{NATIVE}", f"-L{NATIVE}", f"-Wl,-rpath,{NATIVE}", "-ldevice_arena"]
        command = ["cc", "-shared", "-fPIC", "-xc", "-", *linked, "-o", built]
        subprocess.run(command, input=source, text=True, check=True)
        operator = ctypes.PyDLL(built)
    listen()
    operator.run_operator(pool._handle)
    """
    [line] = run_python(program(text)).splitlines()
    assert line.startswith("device_arena WARNING pool allocation failed: cpu: cannot allocate 2")


def test_a_flood_is_counted_and_all_is_logged_at_exit(run_python: Callable[..., str]) -> None:
    text = """
    listen()
    with logging.getLogger().handlers[0].lock:
        for _ in range(3000):
            ask_too_much()
    """
    *lines, last = run_python(program(text)).splitlines()
    assert len(lines) in (1024, 1025)
    assert last.endswith(f" {3000 - len(lines)} more warnings came too fast to be logged")


def test_the_interpreter_exits_while_threads_warn(run_python: Callable[..., str]) -> None:
    text = """
    def keep_asking():
        while True:
            ask_too_much()

    class AsksLast:
        def __del__(self, ask=ask_too_much):
            ask()

    listen()
    last = AsksLast()
    for _ in range(3):
        threading.Thread(target=keep_asking, daemon=True).start()
    ask_too_much()
    """
    for _ in range(5):
        assert "pool allocation failed" in run_python(program(text))


def test_a_forked_child_logs_its_own_warnings_only(run_python: Callable[..., str]) -> None:
    text = """
    class Stuck(logging.Handler):
        def handle(self, record):
            if os.getpid() == parent:
                has_forked.wait()

    parent, has_forked = os.getpid(), threading.Event()
    listen()
    logging.getLogger("device_arena").addHandler(Stuck())
    ask_too_much(2), ask_too_much(3)
    if os.fork() == 0:
        ask_too_much(4)
        sys.exit()
    assert os.wait()[1] == 0
    has_forked.set()
    """
    assert re.findall(r"cannot allocate (\d)", run_python(program(text))) == ["4", "2", "3"]


def test_a_fork_waits_for_a_handler_that_is_writing(run_python: Callable[..., str]) -> None:
    text = """
    class Slow(logging.Handler):
        def emit(self, record):
            with stream_lock:
                is_writing.set()
                time.sleep(0.3)

    stream_lock, is_writing = threading.Lock(), threading.Event()
    logging.getLogger("device_arena").addHandler(Slow())
    ask_too_much()
    is_writing.wait()
    if os.fork() == 0:
        os._exit(stream_lock.locked())
    print(os.wait()[1])
    """
    assert run_python(program(text)) == "0\n"
