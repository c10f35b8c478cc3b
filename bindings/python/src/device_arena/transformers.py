"""A prefix cache for the `generate` of transformers.

    prompts --> look up --> copy the hit into --> model.generate --> copy new blocks out,
                            a DynamicCache                           and publish them

The model decodes on its own cache and its own attention, as it would without this. Nothing of the
shared cache is in use meanwhile, so all of it can give way to the request's tensors.
"""

import contextlib
import dataclasses
import inspect
import threading
import warnings
from typing import Any

import torch
import transformers

from . import _cacheable
from ._arguments import c_string, count
from ._cacheable import Batch
from ._kv_cache import KvCache, KvStats, Sequence
from ._layers import Layers
from ._library import OutOfMemoryError
from ._pool import Pool
from .torch import _device_of

__all__ = ["PrefixCache", "PrefixStats"]

# Until it is saved, a windowed layer keeps the tokens that have left its window.
_SAVE_EVERY = 128


@dataclasses.dataclass(frozen=True)
class PrefixStats(KvStats):
    """A `PrefixCache`'s figures. Its `hit_tokens` are those that the model did not compute."""

    plain_calls: int
    """The calls that could not be cached, and went to `model.generate` as they were."""


class PrefixCache:
    """Lets `generate` skip the tokens at the start of a prompt that an earlier call has computed.

    Any number of threads may use it at once. The prefixes take whatever memory the pool's limit
    leaves, and give way to any other request of the pool. To bound them more tightly, or where the
    pool has no limit, pass `pool.child(limit=...)`.

    It runs the model once on two tokens, to see the shapes of its keys and values. A model that
    cannot be cached gets a warning that says why, and a plain `generate` from then on.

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
        if not hasattr(model, "generate"):
            raise TypeError(f"model is a {type(model).__name__}, which has no generate")
        self._model, self._pools = model, (pool, spill_to)
        self._block_tokens = count(block_tokens, "block_tokens", 1)
        self._lock = threading.RLock()
        self._prompt_tokens = self._hit_tokens = self._plain_calls = self._clears = 0
        self._weights = _cacheable.weights_version(model)
        self._kinds = self._make_kinds()

    def _make_kinds(self) -> list[Layers]:
        """A `Layers` for each window. None at all if the model cannot be cached."""
        model, (pool, spill_to) = self._model, self._pools
        obstacle = _cacheable.obstacle(model)
        if not obstacle:
            device = _device_of(pool)
            if model.device != device:
                raise ValueError(f"the model is on {model.device}, and the pool on {pool.device}")
            past = transformers.DynamicCache(config=model.config)
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=device), cache=past)
            windows: dict[int | None, dict[int, Any]] = {}
            for number, layer in enumerate(past.layers):
                if not past.is_dummy[number]:
                    windows.setdefault(getattr(layer, "sliding_window", None), {})[number] = layer
            layers = [layer for kind in windows.values() for layer in kind.values()]
            if layers and all(it.get_seq_length() == 2 and it.keys.dim() == 4 for it in layers):
                sizes = (pool, spill_to, self._block_tokens)
                return [Layers(samples, window, *sizes) for window, samples in windows.items()]
            obstacle = "its layers do not keep a key and a value for each token"
        warnings.warn(f"{type(model).__name__} gets no prefix cache: {obstacle}", stacklevel=3)
        return []

    def generate(self, *args: Any, name_space: str | None = None, **kwargs: Any) -> Any:
        """Takes and gives what `model.generate` does.

        A call that cannot be cached safely goes to `model.generate` as it is, and counts in
        `plain_calls`: one with `inputs_embeds`, images, `position_ids`, padding on the right, an
        assistant or a cache of its own, or that asks for attentions or hidden states.

        Args:
            name_space: Calls share prefixes only within one name space. Give one to each tenant or
                adapter. A model that has adapters is cached only if this is given.
        """
        space = "" if name_space is None else name_space
        c_string(space, "name_space")
        named = inspect.signature(transformers.GenerationMixin.generate).bind(None, *args).arguments
        arguments = dict(**{k: v for k, v in named.items() if k != "self"}, **kwargs)
        kinds, clears = self._follow_weights()
        is_ambiguous = name_space is None and bool(getattr(self._model, "peft_config", None))
        batch = _cacheable.read_call(self._model, arguments) if kinds and not is_ambiguous else None
        if batch is None:
            with self._lock:
                self._plain_calls += 1
            return self._model.generate(*args, **kwargs)

        call = _Call(self, kinds, batch, space, clears)
        hits = call.restore()
        with self._lock:
            self._prompt_tokens += sum(map(len, batch.prompts))
            self._hit_tokens += hits
        criteria = [*(arguments.get("stopping_criteria") or ()), call]
        arguments["stopping_criteria"] = transformers.StoppingCriteriaList(criteria)
        arguments["cache"] = call.past
        output = self._model.generate(**arguments)
        call.finish()
        return output

    def _follow_weights(self) -> tuple[list[Layers], int]:
        """Starts afresh if the weights have changed. Gives the caches, and the count of clears."""
        with self._lock:
            if self._weights != (weights := _cacheable.weights_version(self._model)):
                self.clear()
                self._kinds = []
                self._kinds, self._weights = self._make_kinds(), weights
            return self._kinds, self._clears

    def clear(self, name_space: str | None = None) -> None:
        """Forgets the prefixes of one name space, or of all. Running calls add no more."""
        with self._lock:
            self._clears += 1
            for kind in self._kinds:
                kind.cache.clear(name_space)

    def stats(self) -> PrefixStats:
        """The current figures. Those of blocks are sums over the kinds of layer."""
        kinds = [dataclasses.asdict(kind.cache.stats()) for kind in self._kinds]
        sums = {it.name: sum(kind[it.name] for kind in kinds) for it in dataclasses.fields(KvStats)}
        sums["lower_hit_tokens"] = max((kind["lower_hit_tokens"] for kind in kinds), default=0)
        sums.update(prompt_tokens=self._prompt_tokens, hit_tokens=self._hit_tokens)
        return PrefixStats(**sums, plain_calls=self._plain_calls)


class _Call:
    """One call of `generate`. To follow its tokens, this poses as a criterion that never stops."""

    def __init__(
        self, owner: PrefixCache, kinds: list[Layers], batch: Batch, name_space: str, clears: int
    ) -> None:
        self.owner, self.kinds, self.batch = owner, kinds, batch
        self.name_space, self.clears = name_space, clears
        self.past = transformers.DynamicCache(config=owner._model.config)
        self.windowed = [it for it in self.past.layers if getattr(it, "is_sliding", False)]
        self.ids: torch.Tensor | None = None
        self.steps = 0

    def restore(self) -> int:
        """Fills `past` with the columns that are cached for every row, and counts their tokens."""
        batch, caches = self.batch, [kind.cache for kind in self.kinds]
        unit = caches[0].block_tokens

        def wanted(columns: int) -> list[tuple[list[int], int]]:
            """Each prompt to the end of the block that has the last column, and its padding."""
            rows = zip(batch.prompts, batch.paddings, strict=True)
            return [(it[: -(min(pad - columns, 0) // unit) * unit + 1], pad) for it, pad in rows]

        def reach(columns: int) -> int:
            rows = wanted(columns)
            return min(pad + KvCache.peek_all(caches, it, self.name_space) for it, pad in rows)

        # With a window, a row that has a long hit need not have a shorter one.
        columns = batch.width
        while (found := reach(columns)) < columns:
            columns = found
        with contextlib.ExitStack() as stack:
            rows: list[tuple[list[Sequence], int]] = []
            for prompt, padding in wanted(columns):
                sequences = KvCache.lookup_all(caches, prompt, self.name_space)
                rows.append(([stack.enter_context(it) for it in sequences], padding))
            hits = sum(max(columns - padding, 0) for padding in batch.paddings)
            # Another request may have evicted a block since it was seen.
            if any(padding + len(sequences[0]) < columns for sequences, padding in rows):
                hits = 0
            for at, kind in enumerate(self.kinds if hits else ()):
                kind.restore(self.past, [(it[at], padding) for it, padding in rows], columns)
        if hits and batch.copies > 1:
            self.past.batch_repeat_interleave(batch.copies)
        for layer in self.windowed:
            layer.activate_past_recording()
        return hits

    def __call__(self, ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        self.ids, self.steps = ids, self.steps + 1
        # The first save waits for the second step, so as not to delay the first token.
        if self.steps == 2 or (self.windowed and self.steps % _SAVE_EVERY == 0):
            self.save()
            # The tokens of a last, partial block have yet to be saved.
            self.cut_windows(self.kinds[0].cache.block_tokens)
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    def finish(self) -> None:
        self.save()
        self.cut_windows(0)
        for layer in self.windowed:
            layer.record_past = False

    def cut_windows(self, least: int) -> None:
        for layer in self.windowed:
            keep = max(layer.sliding_window - 1, least)
            layer.keys, layer.values = layer.keys[:, :, -keep:], layer.values[:, :, -keep:]

    def save(self) -> None:
        """Publishes what there is room for. The request never fails for this."""
        batch = self.batch
        # Beams change places, and have only their prompt in common.
        if batch.has_beams or self.ids is None:
            rows = [(at * batch.copies, it) for at, it in enumerate(batch.prompts)]
        else:
            computed = self.ids[:, : self.past.get_seq_length()].tolist()
            rows = [
                (at, it[batch.paddings[at // batch.copies] :]) for at, it in enumerate(computed)
            ]
        with contextlib.suppress(OutOfMemoryError, torch.OutOfMemoryError):
            for row, tokens in rows:
                for kind in self.kinds:
                    self.publish(kind, row, tokens)

    def publish(self, kind: Layers, row: int, tokens: list[int]) -> None:
        # A lookup leaves out the last token, so it is given one more.
        cache, prompt = kind.cache, [*tokens, 0]
        if cache.peek(prompt, self.name_space) + cache.block_tokens > len(tokens):
            return
        with cache.lookup(prompt, self.name_space) as sequence:
            # A clear after this point stops the sequence itself from publishing.
            if self.clears == self.owner._clears:
                padding = self.batch.paddings[row // self.batch.copies]
                kind.save(self.past, row, padding, sequence, len(tokens))
                sequence.publish(tokens[: len(sequence)])
