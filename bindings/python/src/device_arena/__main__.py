"""Runs an unchanged program with PyTorch, NumPy and ONNX Runtime under a limit.

This only checks the options. It then becomes the program's own interpreter, in which
_startup/sitecustomize.py hands them to _launched.py.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from . import Error, Pool
from ._launched import SETTINGS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m device_arena",
        usage="%(prog)s [OPTION...] (SCRIPT | -m MODULE) [ARGUMENT...]",
        description="Runs an unchanged program with PyTorch, NumPy and ONNX Runtime under a limit. "
        "Each process that it starts has a limit of its own.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--limit", metavar="SIZE", help="such as 4GiB or 80%%, for each device")
    add("--device", action="append", help="cpu, which is the default, or cuda:N; may be repeated")
    add("--trim-after", metavar="TIME", help="return free pages once unused for so long: 10s")
    add("--report", action="store_true", help="at exit, print the peaks and what is live")
    add("--record", metavar="CSV", help="at exit, write a trace for `device-arena plan`")
    own, program = _split(sys.argv[1:])
    options = parser.parse_args(own)
    if not program or program == ["-m"]:
        parser.error("name a script, or a module with -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's options -E, -I and -S would keep the program from getting its pool")
    options.device = list(dict.fromkeys(it.lower() for it in options.device or ["cpu"]))
    if options.trim_after and options.trim_after.replace(".", "", 1).isdigit():
        options.trim_after += "s"
    try:
        for device in options.device:
            if device.startswith("pinned"):
                raise ValueError("--device is cpu or cuda:N")
            Pool(device, options.limit, trim_after=options.trim_after)
        if options.record:
            options.record = os.path.abspath(options.record)
            open(options.record, "ab").close()
    except (Error, OSError, ValueError) as cause:
        parser.error(str(cause))

    os.environ[SETTINGS] = json.dumps(vars(options) | {"first_process": os.getpid()})
    paths = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    flags = sys.orig_argv[1 : -len(sys.argv)]
    flags = flags[:-1] if flags[-1:] == ["-m"] else flags
    os.execv(sys.executable, [sys.executable, *flags, *program])


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The launcher's own options, and the program with its arguments."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        if arguments[at] == "--":
            return arguments[:at], arguments[at + 1 :]
        if arguments[at] == "-" or arguments[at].startswith(("-m", "-c")):
            break
        at += 2 if arguments[at] in ("--limit", "--device", "--trim-after", "--record") else 1
    return arguments[:at], arguments[at:]


if __name__ == "__main__":
    main()
