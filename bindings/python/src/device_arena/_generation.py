"""One call of `generate` with a prefix cache.

    prompts --> look up --> copy the hit into --> model.generate --> copy new blocks out,
                            a DynamicCache                           and publish them

The model decodes on its own cache and its own attention, as it would without this. Nothing of the
shared cache is in use meanwhile, so all of it can give way to the request's tensors.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicSlidingWindowLayer

from ._cacheable import REFUSALS, Batch
from ._kv_cache import KvCache, Sequence
from ._layers import Layers
from ._library import AsleepError

# Until it is saved, a windowed layer keeps the tokens that have left its window.
_SAVE_EVERY = 64


class _RecordingLayer(DynamicSlidingWindowLayer):  # type: ignore[misc]
    """Shows attention only its window. transformers 5.17 shows it all that has been recorded."""

    def update(self, keys: torch.Tensor, *rest: Any, **options: Any) -> tuple[torch.Tensor, ...]:
        visible = self.sliding_window - 1 + keys.shape[-2]
        return tuple(it[:, :, -visible:] for it in super().update(keys, *rest, **options))


class Streamer:
    """Passes tokens on to a streamer, and the prompt only once though the call starts again."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._has_prompt, self._is_at_start = streamer, False, True

    def restart(self) -> None:
        self._is_at_start = True

    def put(self, tokens: torch.Tensor) -> None:
        if not (self._is_at_start and self._has_prompt):
            self._streamer.put(tokens)
        self._has_prompt, self._is_at_start = True, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)


class Call:
    """One call of `generate`. To follow its tokens, this poses as a criterion that never stops."""

    def __init__(
        self,
        config: Any,
        kinds: list[Layers],
        batch: Batch,
        name_space: str,
        may_publish: Callable[[], bool],
    ) -> None:
        self.kinds, self.batch, self.name_space = kinds, batch, name_space
        self.may_publish = may_publish
        self.past = transformers.DynamicCache(config=config)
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
                sequences = KvCache.lookup_all(caches, prompt, self.name_space, running=True)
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
            layer.__class__, layer.record_past = _RecordingLayer, True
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
            layer.__class__, layer.record_past = DynamicSlidingWindowLayer, False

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
        with contextlib.suppress(*REFUSALS, AsleepError):
            news = []
            for row, tokens in rows:
                for kind in self.kinds:
                    if self.has_news(kind, tokens):
                        news.append((kind, row, tokens))
            if news and self.may_publish():
                for kind, row, tokens in news:
                    self.publish(kind, row, tokens)

    def has_news(self, kind: Layers, tokens: list[int]) -> bool:
        # A lookup leaves out the last token, so it is given one more.
        known = kind.cache.peek([*tokens, 0], self.name_space)
        return known + kind.cache.block_tokens <= len(tokens)

    def publish(self, kind: Layers, row: int, tokens: list[int]) -> None:
        with kind.cache.lookup([*tokens, 0], self.name_space, running=True) as sequence:
            padding = self.batch.paddings[row // self.batch.copies]
            kind.save(self.past, row, padding, sequence, len(tokens))
            sequence.publish(tokens[: len(sequence)])
