"""A prefix cache for the `generate` of transformers."""

import collections
import dataclasses
import functools
import inspect
import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import transformers

from . import _cacheable, _fingerprint, _layers
from ._arguments import c_string, count
from ._cacheable import REFUSALS, Uncacheable
from ._fingerprint import Fingerprint
from ._generation import Call, Streamer
from ._kv_cache import KvStats
from ._layers import Layers
from ._library import Error
from ._pool import Pool
from .torch import _device_of, _in_use

__all__ = ["PrefixCache", "PrefixStats", "disable_prefix_cache", "enable_prefix_cache"]

_MOST_STATES = 64
_NO_ROOM = "there was no room to use the cache"


@dataclasses.dataclass(frozen=True)
class PrefixStats(KvStats):
    """A `PrefixCache`'s figures. Its `hit_tokens` are those that the model did not compute."""

    plain_calls: int
    """The calls that could not be cached, and went to `model.generate` as they were."""
    plain_reasons: dict[str, int] = dataclasses.field(hash=False)
    """Why, with the number of calls for each reason."""


@dataclasses.dataclass(eq=False)
class _State:
    """One thing that the model computes, such as with one adapter. It has prefixes of its own."""

    fingerprint: Fingerprint
    number: int
    obstacle: str | None
    tried_width: int = 0
    """The longest prompt that has been seen to give in parts what it does whole."""

    def name_space(self, given: str) -> str:
        return f"{self.number}:{given}"


class PrefixCache:
    """Lets `generate` skip the tokens at the start of a prompt that an earlier call has computed.

    Each call first checks that the model still computes what it did, so weights, adapters and
    settings may change freely. Any number of threads may use it at once. The prefixes take whatever
    memory the pool's limit leaves, and give way to any other request of the pool. To bound them
    more tightly, pass `pool.child(limit=...)`.

    A model that cannot be cached gets a warning that says why, and a plain `generate`.

    Args:
        pool: On the model's device.
        spill_to: A pool on any device, which gets the prefixes that `pool` has no room for.
        block_tokens: Prefixes are shared in multiples of this.
    """

    def __init__(
        self, pool: Pool, model: Any, *, spill_to: Pool | None = None, block_tokens: int = 16
    ) -> None:
        if not isinstance(pool, Pool) or not isinstance(spill_to, Pool | None):
            raise TypeError("pool and spill_to must each be a Pool")
        self._wrapper, self._model = model, _model_in(model)
        if model.device != _device_of(pool):
            raise ValueError(f"the model is on {model.device}, and the pool on {pool.device}")
        self._plain = _without_cache(model.generate)
        inner = _without_cache(self._model.generate)
        self._is_stock = getattr(inner, "__func__", None) is type(self._model).generate
        self._pool, self._spill_to = pool, spill_to
        self._block_tokens = count(block_tokens, "block_tokens", 1)
        # No tensor work is done under this, since an out-of-memory hook may call `clear`.
        self._lock = threading.RLock()
        _caches.add(self)
        self._prompt_tokens = self._hit_tokens = 0
        self._reasons = collections.Counter[str]()
        self._kinds: list[Layers] = []
        self._states: list[_State] = []
        """The one that was used last comes first."""
        self._numbers = itertools.count()
        self._clears = 0
        try:
            _cacheable.check_model(self._model)
        except Uncacheable as reason:
            warnings.warn(f"{type(model).__name__} gets no prefix cache: {reason}", stacklevel=2)

    def generate(self, *args: Any, name_space: str | None = None, **kwargs: Any) -> Any:
        """Takes and gives what `model.generate` does.

        A call that cannot be cached safely goes to `model.generate` as it is, and `stats` says why.

        Args:
            name_space: Calls share prefixes only within one name space. Give one to each tenant.
        """
        space = "" if name_space is None else name_space
        c_string(space, "name_space")
        try:
            arguments = _by_name(args, kwargs)
            call, hits = self._prepare(arguments, space)
        except Uncacheable as obstacle:
            reason = str(obstacle)
        except REFUSALS:
            reason = _NO_ROOM
        else:
            if arguments.get("streamer") is not None:
                arguments["streamer"] = Streamer(arguments["streamer"])
            try:
                return self._run(call, hits, arguments)
            except REFUSALS:
                # After a hit, attention needs a mask, which can take more than the hit saves.
                if not hits or call.steps:
                    raise
            del call
            reason, args, kwargs = _NO_ROOM, (), arguments
            if arguments.get("streamer") is not None:
                arguments["streamer"].restart()
        with self._lock:
            self._reasons[reason] += 1
        return self._plain(*args, **kwargs)

    def _prepare(self, arguments: dict[str, Any], name_space: str) -> tuple[Call, int]:
        """The call with its hit in place, and the tokens of that."""
        model, inputs = self._model, dict(arguments)
        if not self._is_stock:
            raise Uncacheable("the model has a generate of its own")
        if model.device != _device_of(self._pool):
            raise Uncacheable("the model has left the pool's device")
        if self._pool.is_asleep:
            raise Uncacheable("the cache's pool is asleep")
        if self._wrapper.generation_config is not model.generation_config:
            raise Uncacheable("the wrapper has settings of its own")
        if self._wrapper is not model:
            _cacheable.check_wrapper(self._wrapper)
        if not self._states:
            _cacheable.check_model(model)
        batch = _cacheable.read_call(model, inputs.pop("generation_config", None), inputs)
        fingerprint = _fingerprint.take(model)
        state, kinds, clears = self._find_state(fingerprint)
        if fingerprint.is_foreign and not state.obstacle and batch.width > state.tried_width:
            self._try_split(state, _cacheable.trial_width(model, batch.width))
        if state.obstacle:
            raise Uncacheable(state.obstacle)

        def may_publish() -> bool:
            return fingerprint.still_fits(model) and clears == self._clears

        call = Call(model.config, kinds, batch, state.name_space(name_space), may_publish)
        return call, call.restore()

    def _run(self, call: Call, hits: int, arguments: dict[str, Any]) -> Any:
        changed = {k: v for k, v in arguments.items() if k not in _cacheable.CACHE_ARGUMENTS}
        criteria = [*(arguments.get("stopping_criteria") or ()), call]
        changed["stopping_criteria"] = transformers.StoppingCriteriaList(criteria)
        changed[_cacheable.cache_argument(self._model)] = call.past
        try:
            output = self._plain(**changed)
        finally:
            if call.steps:
                with self._lock:
                    self._prompt_tokens += sum(map(len, call.batch.prompts))
                    self._hit_tokens += hits
        call.finish()
        return output

    def _find_state(self, fingerprint: Fingerprint) -> tuple[_State, list[Layers], int]:
        """Also gives the kinds of layer, and the number of clears, that go with the state."""
        with self._lock:
            if found := self._use_state(fingerprint):
                return found, self._kinds, self._clears
        obstacle, kinds = None, None
        try:
            _cacheable.check_model(self._model)
            kinds = self._fit_kinds()
        except Uncacheable as reason:
            obstacle = str(reason)
        with self._lock:
            # Another thread may have been making the same trials.
            if not (state := self._use_state(fingerprint)):
                # An adapter is likely to be chosen again, but old weights are gone for good.
                if self._states and self._states[0].fingerprint.weights != fingerprint.weights:
                    self.clear()
                if kinds and _layout(kinds) != _layout(self._kinds):
                    self.clear()
                    self._kinds = kinds
                state = _State(fingerprint, next(self._numbers), obstacle)
                self._states = [state, *self._states][:_MOST_STATES]
            return state, self._kinds, self._clears

    def _try_split(self, state: _State, width: int) -> None:
        try:
            _cacheable.check_split(self._model, width)
            state.tried_width = max(state.tried_width, width)
        except Uncacheable as reason:
            state.obstacle = str(reason)

    def _use_state(self, fingerprint: Fingerprint) -> _State | None:
        state = next((it for it in self._states if it.fingerprint == fingerprint), None)
        if state:
            self._states = [state, *(it for it in self._states if it is not state)]
        return state

    def _fit_kinds(self) -> list[Layers]:
        """Runs the model to see its keys and values, and gives a `Layers` for each window."""
        past = transformers.DynamicCache(config=self._model.config)
        _cacheable.run(self._model, past, range(2))
        windows: dict[int | None, dict[int, Any]] = {}
        for number, layer in enumerate(past.layers):
            if type(layer).__name__ != "DummyLayer":
                windows.setdefault(getattr(layer, "sliding_window", None), {})[number] = layer
        layers = [layer for kind in windows.values() for layer in kind.values()]
        if not layers or any(it.get_seq_length() != 2 or it.keys.dim() != 4 for it in layers):
            raise Uncacheable("the model's layers do not keep a key and a value for each token")
        wanted = [(window, _layers.planes_of(samples)) for window, samples in windows.items()]
        if wanted == _layout(kinds := self._kinds):
            return kinds
        sizes = (self._pool, self._spill_to, self._block_tokens)
        return [Layers(samples, window, *sizes) for window, samples in windows.items()]

    def clear(self, name_space: str | None = None) -> None:
        """Forgets the prefixes of one name space, or of all. Running calls add no more."""
        if name_space is not None:
            c_string(name_space, "name_space")
        with self._lock:
            self._clears += 1
            for kind in self._kinds:
                if name_space is None:
                    kind.cache.clear()
                else:
                    for state in self._states:
                        kind.cache.clear(state.name_space(name_space))
            if name_space is None:
                self._states = []

    def stats(self) -> PrefixStats:
        """The current figures. Those of blocks are sums over the kinds of layer."""
        kinds = [dataclasses.asdict(kind.cache.stats()) for kind in self._kinds]
        sums = {it.name: sum(kind[it.name] for kind in kinds) for it in dataclasses.fields(KvStats)}
        sums["lower_hit_tokens"] = max((kind["lower_hit_tokens"] for kind in kinds), default=0)
        sums.update(prompt_tokens=self._prompt_tokens, hit_tokens=self._hit_tokens)
        reasons = dict(self._reasons)
        return PrefixStats(**sums, plain_calls=sum(reasons.values()), plain_reasons=reasons)


_caches = weakref.WeakSet[PrefixCache]()


def _renew_locks() -> None:
    """A thread that held one is not in the forked child."""
    for cache in _caches:
        cache._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)


def enable_prefix_cache(
    model: Any, pool: Pool | None = None, *, spill_to: Pool | None = None, block_tokens: int = 16
) -> PrefixCache:
    """Makes `model.generate` itself cache, so that `pipeline` and other callers gain unchanged.

    A copy of the model, or one that is unpickled, has no cache. A second call replaces the cache.

    Args:
        pool: By default the one that PyTorch is using for the model's device. If there is none, a
            model on the CPU gets a new one. For the other arguments, see `PrefixCache`.

    Raises:
        Error: The model is on a GPU for which there is no pool.
    """
    model = _model_in(model)
    if pool is None:
        pool = _in_use.get(model.device)
    if pool is None and model.device.type != "cpu":
        raise Error(f"PyTorch has no pool for {model.device}; call device_arena.torch.use first")
    cache = PrefixCache(pool or Pool(), model, spill_to=spill_to, block_tokens=block_tokens)
    model.generate = _CachedGenerate(cache)
    return cache


def disable_prefix_cache(model: Any) -> None:
    """Undoes `enable_prefix_cache(model)`, and frees the prefixes."""
    model = _model_in(model)
    generate = model.generate
    if not isinstance(generate, _CachedGenerate):
        raise ValueError(f"the generate of this {type(model).__name__} has no prefix cache")
    model.generate = generate.cache._plain
    if _cacheable.is_own_method(model, "generate"):
        del model.generate
    generate.cache.clear()


class _CachedGenerate:
    """Stands in a model's `__dict__` for its `generate`."""

    def __init__(self, cache: PrefixCache) -> None:
        functools.update_wrapper(self, cache._plain)
        self.cache = cache

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.cache.generate(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        # The copy of the model has no attributes yet, so this finds the method of its class.
        return getattr, (self.cache._model, "generate")


def _layout(kinds: list[Layers]) -> list[tuple[int | None, Any]]:
    return [(it.window, it.planes) for it in kinds]


def _model_in(model: Any) -> Any:
    if not hasattr(model, "generate"):
        raise TypeError(f"model is a {type(model).__name__}, which has no generate")
    return _cacheable.unwrap(model)


def _without_cache(generate: Callable[..., Any]) -> Callable[..., Any]:
    owner = getattr(generate, "__self__", None)
    cache = generate.cache if isinstance(generate, _CachedGenerate) else owner
    return cache._plain if isinstance(cache, PrefixCache) else generate


def _by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = inspect.signature(transformers.GenerationMixin.generate).bind(None, *args).arguments
    return dict(**{k: v for k, v in named.items() if k != "self"}, **kwargs)
