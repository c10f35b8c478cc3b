"""Decides what `PrefixCache` may share: keys and values that depend on the tokens and nothing else.

Whatever is not known to be such is left to a plain `generate`.
"""

import dataclasses
import inspect
from typing import Any

import torch
import transformers
from transformers import cache_utils

_MODES = {"greedy_search", "sample", "beam_search", "beam_sample"}
# The arguments of `generate`, outside its configuration, that do not reach the model.
_HARMLESS = {
    "logits_processor",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
    "tokenizer",
}


def obstacle(model: Any) -> str | None:
    """Why nothing of this model can be cached, if that is so."""
    config, arguments = model.config, inspect.signature(_unwrapped(model).forward).parameters
    if config.is_encoder_decoder or config.get_text_config(decoder=True) is not config:
        return "it is not a decoder of text alone"
    if missing := {"cache", "attention_mask", "position_ids"} - set(arguments):
        return f"its forward has no argument {min(missing)!r}"
    if not model._supports_default_dynamic_cache():
        return "it has a cache of its own"
    kinds = cache_utils.get_layer_types_and_kwargs(config)[0]
    if unknown := set(kinds) - {"full_attention", "sliding_attention", "dummy"}:
        return f"it has layers of the kind {min(unknown)!r}"
    parts = (config, *model.modules())
    if any(getattr(part, "is_causal", True) is False for part in parts):
        return "its tokens attend to later ones"
    ropes = " ".join(str(getattr(part, "rope_type", "")) for part in parts)
    if "dynamic" in ropes or "longrope" in ropes:
        return "its position encoding changes with the length of the prompt"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it is spread over several devices"
    return None


def _unwrapped(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def weights_version(model: Any) -> int:
    """Changes when a weight is replaced, converted or written in place, unless through `.data`."""
    states = (
        (it.data_ptr(), it.dtype, 0 if it.is_inference() else it._version)
        for it in model.parameters()
    )
    return hash(tuple(states))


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


def read_call(model: Any, arguments: dict[str, Any]) -> Batch | None:
    """None if the call cannot be cached, or is malformed. `arguments` are all by name."""
    given = {k: v for k, v in arguments.items() if v is not None and k not in _HARMLESS}
    config, rest = model._prepare_generation_config(given.pop("generation_config", None), **given)
    ids, mask = (
        rest.pop("inputs" if "inputs" in rest else "input_ids", None),
        rest.pop("attention_mask", None),
    )
    if rest or not _is_ordinary(model, config):
        return None
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or ids.numel() == 0:
        return None
    if ids.dtype not in (torch.int32, torch.int64):
        return None
    ids = ids.cpu()
    if mask is None:
        mask = _inferred_mask(ids, config)
    if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape or (ids < 0).any():
        return None
    mask, width = mask.cpu(), ids.shape[1]
    paddings = (mask == 0).sum(dim=1, keepdim=True)
    is_padded_left = (mask == (torch.arange(width, device="cpu") >= paddings)).all()
    if not is_padded_left or paddings.max() == width:
        return None
    paddings = paddings.flatten().tolist()
    prompts = [row[padding:] for row, padding in zip(ids.tolist(), paddings, strict=True)]
    copies = max(config.num_beams, config.num_return_sequences)
    return Batch(prompts, paddings, width, copies, has_beams=config.num_beams > 1)


def _is_ordinary(model: Any, config: transformers.GenerationConfig) -> bool:
    return bool(
        config.get_generation_mode().value in _MODES
        and config.use_cache
        and config.cache_implementation is None
        and not config.token_healing
        and not model.training
        and not torch.is_autocast_enabled(model.device.type)
    )


def _inferred_mask(ids: torch.Tensor, config: transformers.GenerationConfig) -> torch.Tensor:
    """`generate` masks the padding token, unless that also ends a text."""
    pad, ends = config.pad_token_id, config.eos_token_id
    if pad is None or (ends is not None and (torch.as_tensor(ends) == pad).any()):
        return torch.ones_like(ids)
    return ids != pad
