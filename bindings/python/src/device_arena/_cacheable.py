"""Decides what `PrefixCache` may share: keys and values that depend on the tokens and nothing else.

Whatever is not known to be such is left to a plain `generate`.
"""

import dataclasses
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from transformers import cache_utils

REFUSALS = (MemoryError, torch.OutOfMemoryError)
CACHE_ARGUMENTS = ("cache", "past_key_values")
"""What transformers calls a model's cache today, and what it did at first."""

_MODES = {"greedy_search", "sample", "beam_search", "beam_sample"}
# The arguments of `generate`, outside its configuration, that do not reach the model.
_HARMLESS = {
    "labels",
    "logits_processor",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
    "tokenizer",
}


class Uncacheable(Exception):
    """Says why a call goes to a plain `generate`. The text is a key of the statistics."""


def unwrap(model: Any) -> Any:
    """The model inside PEFT's and `torch.compile`'s wrappers."""
    model = getattr(model, "_orig_mod", model)
    return unwrap(model.get_base_model()) if hasattr(model, "get_base_model") else model


def is_own_method(module: Any, name: str) -> bool:
    """Whether an attribute is the method of the class, even if it has been put back by hand."""
    method, own = getattr(module, name), getattr(type(module), name, None)
    return inspect.ismethod(method) and method.__self__ is module and method.__func__ is own


def cache_argument(model: Any) -> str:
    arguments = inspect.signature(model.forward).parameters
    return next((it for it in CACHE_ARGUMENTS if it in arguments), CACHE_ARGUMENTS[0])


def run(model: Any, past: Any, positions: range) -> None:
    """Adds these positions of a fixed prompt to `past`."""
    device, words = model.device, model.config.vocab_size
    inputs = {
        "input_ids": [[(7919 * (at + 1)) % words for at in positions]],
        "position_ids": [list(positions)],
    }
    options = {cache_argument(model): past, "use_cache": True}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        options["logits_to_keep"] = 1
    try:
        with torch.no_grad():
            tensors = {name: torch.tensor(it, device=device) for name, it in inputs.items()}
            model.forward(**tensors, **options)
    except REFUSALS:
        raise
    except Exception as cause:
        raise Uncacheable(f"a trial run of the model raised {type(cause).__name__}") from cause


def run_watched(
    model: Any, ends: Iterable[int], watch: Callable[[torch.Tensor, torch.Tensor, int], None]
) -> None:
    """Runs the parts between `ends`, and shows `watch` each layer's new keys and values."""

    def update(keys: torch.Tensor, values: torch.Tensor, layer: int, *rest: Any, **kw: Any) -> Any:
        watch(keys, values, layer)
        return transformers.DynamicCache.update(past, keys, values, layer, *rest, **kw)

    past = transformers.DynamicCache(config=model.config)
    past.update = update
    try:
        for start, stop in itertools.pairwise(ends):
            run(model, past, range(start, stop))
    finally:
        del past.update


def check_model(model: Any) -> None:
    """Raises `Uncacheable` if the model's kind rules a cache out."""
    config, arguments = model.config, inspect.signature(model.forward).parameters
    if config.is_encoder_decoder or config.get_text_config(decoder=True) is not config:
        raise Uncacheable("the model is not a decoder of text alone")
    if type(model).generate is not transformers.GenerationMixin.generate:
        raise Uncacheable("the model has a generate of its own")
    if missing := {cache_argument(model), "attention_mask", "position_ids"} - set(arguments):
        raise Uncacheable(f"the model's forward has no argument {min(missing)!r}")
    if not model._supports_default_dynamic_cache() or not hasattr(config, "num_hidden_layers"):
        raise Uncacheable("the model has a cache of its own")
    kinds = cache_utils.get_layer_types_and_kwargs(config)[0]
    if unknown := set(kinds) - {"full_attention", "sliding_attention", "dummy"}:
        raise Uncacheable(f"the model has layers of the kind {min(unknown)!r}")
    parts = (config, *model.modules())
    if any(getattr(part, "is_causal", True) is False for part in parts):
        raise Uncacheable("the model's tokens attend to later ones")
    if hasattr(config, "mask_token_id") and hasattr(config, "causal"):  # XLM and its like.
        raise Uncacheable("the model adds a token of its own to each step")
    ropes = " ".join(str(getattr(part, "rope_type", "")) for part in parts)
    if "dynamic" in ropes or "longrope" in ropes:
        raise Uncacheable("the model's position encoding changes with the length of the prompt")
    # Doge picks its window from all the keys of a call, and Moshi has one only in its cache.
    homes = {sys.modules.get(type(part).__module__) for part in parts}
    masks_windows = any(hasattr(it, "create_sliding_window_causal_mask") for it in homes)
    if hasattr(config, "keep_window_size") or ("sliding_attention" in kinds and not masks_windows):
        raise Uncacheable("the model's window depends on how the prompt is split")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise Uncacheable("the model is spread over several devices")


def trial_width(model: Any, width: int) -> int:
    """The next power of two that the model can take, so that a growing chat needs few trials."""
    ample = 1 << (width - 1).bit_length()
    longest = getattr(model.config, "max_position_embeddings", None) or ample
    return max(12, width, min(ample, longest))


def check_split(model: Any, width: int) -> None:
    """Raises `Uncacheable` unless a prompt of that width gives in parts what it does whole."""
    # A part's mask has a row for each of its tokens, so the parts are short.
    ends = (0, *range(7, width - 1, 128), width - 1, width)
    whole, split = _values(model, 0, width), _values(model, *ends)
    for layer, parts in whole.items():
        noise = max(16 * torch.finfo(parts[0].dtype).eps, 2e-3)
        right, got = (torch.cat(it).float().flatten(1) for it in (parts, split[layer]))
        if ((got - right).norm(dim=1) > noise * right.norm(dim=1)).any():
            raise Uncacheable("the model's result depends on how the prompt is split")


def _values(model: Any, *ends: int) -> dict[int, list[torch.Tensor]]:
    """Each layer's values, token first, for the parts between `ends`. A window would drop some."""
    seen: dict[int, list[torch.Tensor]] = {}

    def watch(_keys: torch.Tensor, values: torch.Tensor, layer: int) -> None:
        seen.setdefault(layer, []).append(values.transpose(0, 2).to("cpu", copy=True))

    run_watched(model, ends, watch)
    return seen


def check_wrapper(wrapper: Any) -> None:
    """Raises `Uncacheable` if PEFT changes the call on its way to the model."""
    for it in getattr(wrapper, "peft_config", {}).values():
        is_positional = getattr(it, "alora_invocation_tokens", None) or it.peft_type == "XLORA"
        if it.is_prompt_learning or is_positional:
            raise Uncacheable("the adapter depends on the whole prompt")


@dataclasses.dataclass(frozen=True)
class Batch:
    """The prompts of one call of `generate`."""

    prompts: list[list[int]]
    """Without their padding."""
    paddings: list[int]
    width: int
    copies: int
    """The rows that `generate` makes of each prompt."""
    has_beams: bool


def read_call(model: Any, settings: Any, arguments: dict[str, Any]) -> Batch:
    """Raises `Uncacheable` if the call cannot be cached. `arguments` are all by name."""
    _check_surroundings(model)
    # A setting that is given as None overrides the model's, so only the inputs are filtered.
    given = {k: v for k, v in arguments.items() if k not in _HARMLESS}
    config, rest = model._prepare_generation_config(settings, **given)
    rest = {k: v for k, v in rest.items() if v is not None}
    ids = rest.pop("inputs" if "inputs" in rest else "input_ids", None)
    mask = rest.pop("attention_mask", None)
    if rest:
        raise Uncacheable(f"the call has {min(rest)}")
    _check_settings(config)
    is_matrix = isinstance(ids, torch.Tensor) and ids.dim() == 2 and ids.numel() > 0
    if not is_matrix or ids.dtype not in (torch.int32, torch.int64) or (ids := ids.cpu()).min() < 0:
        raise Uncacheable("the call has no batch of tokens")
    if mask is None:
        mask = _inferred_mask(ids, config)
    if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape:
        raise Uncacheable("the mask does not have the shape of the tokens")
    mask, width = mask.cpu(), ids.shape[1]
    paddings = (mask == 0).sum(dim=1, keepdim=True)
    is_padded_left = (mask == (torch.arange(width, device="cpu") >= paddings)).all()
    if not is_padded_left or paddings.max() == width:
        raise Uncacheable("the padding is not all on the left")
    paddings = paddings.flatten().tolist()
    prompts = [row[padding:] for row, padding in zip(ids.tolist(), paddings, strict=True)]
    beams = config.num_beams or 1
    copies = max(beams, config.num_return_sequences or 1)
    return Batch(prompts, paddings, width, copies, has_beams=beams > 1)


def _check_surroundings(model: Any) -> None:
    if model.training:
        raise Uncacheable("the model is in training mode")
    if torch.is_autocast_enabled(model.device.type):
        raise Uncacheable("autocast is on")
    modes = torch.overrides._get_current_function_mode_stack()
    is_overridden = any(type(it).__name__ != "DeviceContext" for it in modes)
    if is_overridden or torch._C._len_torch_dispatch_stack():
        raise Uncacheable("a mode overrides PyTorch's operators")


def _check_settings(config: transformers.GenerationConfig) -> None:
    if (mode := config.get_generation_mode().value) not in _MODES:
        raise Uncacheable(f"the call uses {mode}")
    if not config.use_cache:
        raise Uncacheable("use_cache is off")
    names = ["cache_implementation", "token_healing", "is_assistant"]
    # Earlier versions start their chunks at the first token, whatever the cache has.
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
        names.append("prefill_chunk_size")
    for name in names:
        if getattr(config, name, None):
            raise Uncacheable(f"the call has {name}")


def _inferred_mask(ids: torch.Tensor, config: transformers.GenerationConfig) -> torch.Tensor:
    """`generate` masks the padding token, unless that also ends a text."""
    pad, ends = config.pad_token_id, config.eos_token_id
    if pad is None or (ends is not None and (torch.as_tensor(ends) == pad).any()):
        return torch.ones_like(ids)
    return ids != pad
