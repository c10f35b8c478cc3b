"""Gives each engine a pool as the program imports it, under `python -m device_arena`."""

import atexit
import contextlib
import functools
import importlib
import json
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _importing
from ._interpreter import keep_for_good
from ._pool import Pool

SETTINGS = "DEVICE_ARENA_LAUNCH"


def start() -> None:
    if SETTINGS not in os.environ:
        return
    launch = _Launch(json.loads(os.environ[SETTINGS]))
    actions: dict[str, Callable[[Any], None]] = {}
    for engine in ("numpy", "onnxruntime", "torch"):
        actions[engine] = actions[f"device_arena.{engine}"] = functools.partial(launch.give, engine)
    _importing.after_from_pretrained(_adopt)
    _importing.after_import(actions)


class _Launch:
    """One process's pools. A pool is opened when an engine first needs it."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._process = settings, os.getpid()
        self._is_first = self._process == settings["first_process"]
        self._pools: dict[str, Pool] = {}
        self._served: set[str] = set()
        self._lock = threading.Lock()
        self._recordings = contextlib.ExitStack()
        if self._is_first and "cpu" in settings["device"]:
            self._pool("cpu")
        atexit.register(self._finish)

    def _pool(self, device: str) -> Pool:
        settings = self._settings
        with self._lock:
            if device not in self._pools:
                pool = Pool(device, settings["limit"], trim_after=settings["trim_after"])
                if settings["record"] and self._process == os.getpid():
                    self._recordings.enter_context(pool.record(self._trace(device)))
                self._pools[device] = pool
            return self._pools[device]

    def _trace(self, device: str) -> Path:
        path, marks = Path(self._settings["record"]), []
        if not self._is_first:
            marks.append(str(self._process))
        if len(self._settings["device"]) > 1:
            marks.append(device.replace(":", ""))
        return path.with_name(".".join([path.stem, *marks]) + path.suffix)

    def give(self, engine: str, _imported: object) -> None:
        devices = [it for it in self._settings["device"] if it == "cpu" or engine == "torch"]
        if engine in self._served or not devices:
            return
        ours = importlib.import_module(f"device_arena.{engine}")
        # If the program is importing our module for the engine, this comes again after that.
        if engine in self._served or not hasattr(ours, "use"):
            return
        self._served.add(engine)
        if engine == "onnxruntime":
            _serve_sessions(ours, self._pool("cpu"))
            return
        for device in devices:
            ours.use(self._pool(device))
        if engine == "torch":
            _adopt_assigned_weights(ours)

    def _finish(self) -> None:
        if self._process != os.getpid():  # A forked worker has copies of its parent's files.
            keep_for_good(self._recordings)
            return
        with self._recordings:
            for pool in self._pools.values() if self._settings["report"] else ():
                stats = pool.stats()
                if self._is_first or stats.allocations:
                    print(
                        f"device_arena, process {self._process}, {pool.device}: "
                        f"peaks of {stats.live_peak / 2**20:.1f} MiB live and "
                        f"{stats.held_peak / 2**20:.1f} MiB held; {stats.failures} refused\n"
                        f"{pool.report()}",
                        end="",
                        file=sys.stderr,
                    )


def _serve_sessions(ours: Any, pool: Pool) -> None:
    runtime = sys.modules["onnxruntime"]
    own = runtime.InferenceSession.__init__

    @functools.wraps(own)
    def init(
        self: Any, path_or_bytes: Any, sess_options: Any = None, *args: Any, **kw: Any
    ) -> None:
        options = sess_options or runtime.SessionOptions()
        # Options that have an allocator already, from an earlier session or the program, keep it.
        try:
            options.get_session_config_entry("session.use_env_allocators")
        except RuntimeError:
            ours.use(pool, options)
        own(self, path_or_bytes, options, *args, **kw)

    runtime.InferenceSession.__init__ = init


def _adopt(module: Any) -> None:
    sys.modules["device_arena.torch"]._adopt_outside(module)


def _adopt_assigned_weights(ours: Any) -> None:
    """With `assign=True`, a module takes the tensors of a mapped checkpoint as they are."""
    own = ours.torch.nn.Module.load_state_dict

    @functools.wraps(own)
    def load_state_dict(
        self: Any, state_dict: Any, strict: bool = True, assign: bool = False
    ) -> Any:
        result = own(self, state_dict, strict, assign)
        if assign:
            _adopt(self)
        return result

    ours.torch.nn.Module.load_state_dict = load_state_dict
