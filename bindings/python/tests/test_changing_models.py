"""However a model changes, `PrefixCache` gives what its `generate` does."""

import copy
import functools
import io
import os
import pickle
import threading
from collections.abc import Callable
from pathlib import Path

import peft
import pytest
import torch
import transformers
from test_transformers import SIZES, build, compare, padded, text
from transformers import PreTrainedModel, masking_utils
from transformers.models.llama import modeling_llama

import device_arena.torch
from device_arena import Pool, _cacheable, _checksum, _fingerprint
from device_arena.transformers import PrefixCache, disable_prefix_cache, enable_prefix_cache

PROMPT = padded(text(0, 40))
STEERING = {"strength": 0.0}
Change = Callable[[PreTrainedModel, pytest.MonkeyPatch], object]


@pytest.fixture
def llama() -> PreTrainedModel:
    return build(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 4}))


def lora(**options: object) -> peft.LoraConfig:
    targets = ["k_proj", "v_proj"]
    return peft.LoraConfig("CAUSAL_LM", target_modules=targets, init_lora_weights=False, **options)


def train(model: PreTrainedModel, _: object) -> None:
    model(**PROMPT, labels=PROMPT["input_ids"]).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.02, fused=True).step()


def swap_two_words(model: PreTrainedModel, _: object) -> None:
    words, pair = model.model.embed_tokens.weight.data, text(0, 40)[:2]
    words[pair] = words[pair[::-1]]


def swap_two_layers(model: PreTrainedModel, _: object) -> None:
    layers = model.model.layers
    layers[2].mlp, layers[3].mlp = layers[3].mlp, layers[2].mlp


WINDOW = masking_utils.sliding_window_overlay(8)


def windowed_mask(**options: object) -> object:
    options["mask_function"] = masking_utils.and_masks(options["mask_function"], WINDOW)
    return masking_utils.sdpa_mask(**options | {"allow_is_causal_skip": False})


class WindowedMask:
    def __call__(self, **options: object) -> object:
        return masking_utils.create_causal_mask(**options, and_mask_function=WINDOW)


def replace_mask(by: Callable[..., object]) -> Change:
    return lambda _, patch: patch.setattr(modeling_llama, "create_causal_mask", by)


CHANGES: dict[str, Change] = {
    "fused optimiser": train,
    "negated through data": lambda it, _: it.model.layers[2].mlp.up_proj.weight.data.neg_(),
    "two words swapped": swap_two_words,
    "two layers swapped": swap_two_layers,
    "converted": lambda it, _: it.double(),
    "buffer": lambda it, _: it.model.rotary_emb.inv_freq.data.mul_(2),
    "attribute": lambda it, _: setattr(it.model.layers[2].self_attn, "scaling", 2.0),
    "activation": lambda it, _: setattr(it.model.layers[2].mlp, "act_fn", torch.nn.Tanh()),
    "configuration": lambda it, _: setattr(it.config, "num_hidden_layers", 3),
    "adapter merged": lambda it, _: peft.get_peft_model(it, lora()).merge_and_unload(),
    "adapter added": lambda it, _: peft.get_peft_model(it, lora()),
    "class patched": lambda _, patch: patch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda self, x: x
    ),
    "one layer's call patched": lambda it, patch: patch.setattr(
        modeling_llama.LlamaMLP,
        "__call__",
        lambda self, x: self.forward(x) + (self is it.model.layers[2].mlp),
    ),
    "function patched": lambda _, patch: patch.setattr(modeling_llama, "rotate_half", lambda x: x),
    "mask registered": lambda _, patch: patch.setitem(
        transformers.AttentionMaskInterface._global_mapping, "sdpa", windowed_mask
    ),
    "mask from a partial": replace_mask(
        functools.partial(masking_utils.create_causal_mask, and_mask_function=WINDOW)
    ),
    "mask from an object": replace_mask(WindowedMask()),
    "mask from a method": replace_mask(WindowedMask().__call__),
    "operator patched": lambda _, patch: patch.setattr(torch.nn.functional, "silu", torch.tanh),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_starts_afresh(
    llama: PreTrainedModel, change: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    cache = PrefixCache(Pool(), llama)
    compare(cache, **PROMPT)
    CHANGES[change](llama, monkeypatch)
    assert [compare(cache, **PROMPT) for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("checksum", [_checksum.of, _checksum._with_operators])
def test_a_checksum_sees_every_bit_and_every_swap(checksum: Callable[..., list[int]]) -> None:
    for size in (131, 132):
        data = torch.arange(size, dtype=torch.uint8)
        changed = [data, data.flip(0), data.roll(64), data ^ 128]
        for bit in range(8 * size):
            changed.append(data.clone())
            changed[-1][bit // 8] ^= 1 << bit % 8
        assert len(set(checksum(changed))) == len(changed)
        assert checksum([data]) == checksum([data.clone()])


@pytest.mark.parametrize("checksum", [_checksum.of, _checksum._with_operators])
@pytest.mark.parametrize("value", [1, 1 << 32])
def test_a_checksum_tells_masks_apart(checksum: Callable[..., list[int]], value: int) -> None:
    for size in (16, 40):
        masks = (torch.arange(1024)[:, None] >> torch.arange(size) & 1) * value
        assert len(set(checksum(list(masks)))) == len(masks)


def test_each_adapter_keeps_its_own_prefixes(llama: PreTrainedModel) -> None:
    model = peft.get_peft_model(llama, lora(), adapter_name="x")
    model.add_adapter("y", lora())
    cache, hits = PrefixCache(Pool(), model.eval()), []
    for name in "xyxy":
        model.set_adapter(name)
        hits.append(compare(cache, **PROMPT))
    with model.disable_adapter():
        hits.append(compare(cache, **PROMPT))
    hits.append(compare(cache, **PROMPT, adapter_names=["x"]))
    assert hits == [0, 0, 32, 32, 0, 0]


@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=4),
        lora(alora_invocation_tokens=text(0, 40)[20:23]),
    ],
    ids=["prompt tuning", "activated LoRA"],
)
def test_adapters_that_go_by_the_prompt_get_a_plain_call(
    llama: PreTrainedModel, config: peft.PeftConfig, is_enabled: bool
) -> None:
    model = peft.get_peft_model(llama, config).eval()
    expected = model.generate(**PROMPT, max_new_tokens=4)
    cache = enable_prefix_cache(model, Pool()) if is_enabled else PrefixCache(Pool(), model)
    for _ in range(2):
        output = (model if is_enabled else cache).generate(**PROMPT, max_new_tokens=4)
        assert torch.equal(output, expected)
    assert cache.stats().plain_calls == 2


def test_hooks_get_a_plain_call_while_they_last(llama: PreTrainedModel) -> None:
    cache, mlp = PrefixCache(Pool(), llama), llama.model.layers[2].mlp
    compare(cache, **PROMPT)
    everywhere = torch.nn.modules.module.register_module_forward_hook
    for register in (mlp.register_forward_hook, everywhere):
        with register(lambda module, _, output: output + 3 if module is mlp else None):
            assert compare(cache, **PROMPT) == 0
    own = mlp.forward
    mlp.forward = lambda x: own(x) + 3
    assert compare(cache, **PROMPT) == 0
    mlp.forward = own
    llama.enable_input_require_grads()
    llama(**PROMPT, output_hidden_states=True)
    assert compare(cache, **PROMPT) == 32
    assert cache.stats().plain_reasons == {
        "the model has a forward hook": 2,
        "a module's forward has been replaced": 1,
    }


class Steered(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, where: Callable[[torch.Tensor], object]) -> None:
        super().__init__()
        self.inner, self.where = inner, where

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        output = self.inner(ids)
        output[self.where(ids)] += STEERING["strength"]
        return output


@pytest.mark.parametrize(
    ("where", "hits"),
    [
        (lambda ids: ids == text(0, 40)[5], 32),
        (lambda _: (..., -1, slice(None)), 0),
        (lambda _: (0, slice(20)), 0),
    ],
    ids=["one word", "the last position", "the first positions"],
)
def test_a_module_of_the_users_is_followed_to_its_variables(
    llama: PreTrainedModel, where: Callable[..., object], hits: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    llama.model.embed_tokens = Steered(llama.model.embed_tokens, where)
    cache = PrefixCache(Pool(), llama)
    assert [compare(cache, **PROMPT) for _ in range(2)] == [0, 32]
    monkeypatch.setitem(STEERING, "strength", 1.0)
    assert [compare(cache, **PROMPT) for _ in range(2)] == [0, hits]


def test_a_module_that_acts_only_in_long_prompts_gets_a_plain_call(
    llama: PreTrainedModel, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(STEERING, "strength", 1.0)
    llama.model.embed_tokens = Steered(llama.model.embed_tokens, lambda _: (0, slice(300, None)))
    cache = PrefixCache(Pool(), llama)
    assert [compare(cache, **padded(text(0, length))) for length in (40, 200, 400)] == [0, 32, 0]
    assert list(cache.stats().plain_reasons.values()) == [1]


def test_a_trial_sees_what_has_left_the_window(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(STEERING, "strength", 1.0)
    model = build(transformers.MistralConfig(**SIZES, sliding_window=5))
    model.model.embed_tokens = Steered(model.model.embed_tokens, lambda _: (0, slice(3, 5)))
    cache = PrefixCache(Pool(), model)
    assert [compare(cache, **PROMPT) for _ in range(2)] == [0, 0]
    assert cache.stats().plain_calls == 2


def test_a_trials_memory_grows_only_as_the_prompt_does(llama: PreTrainedModel) -> None:
    def peak(width: int) -> int:
        device_arena.torch.use(pool := Pool())
        try:
            _cacheable.check_split(llama, width)
        finally:
            device_arena.torch.stop_using(pool)
        return pool.stats().live_peak

    assert peak(2048) < 5 * peak(512)


def test_a_growing_chat_needs_a_trial_only_when_it_has_doubled(
    llama: PreTrainedModel, monkeypatch: pytest.MonkeyPatch
) -> None:
    llama.model.embed_tokens = Steered(llama.model.embed_tokens, lambda ids: ids == 0)
    cache, widths = PrefixCache(Pool(), llama), []
    monkeypatch.setattr(_cacheable, "check_split", lambda _, width: widths.append(width))
    for length in 40, 50, 64, 65, 100, 20:
        compare(cache, **padded(text(0, length)))
    assert widths == [64, 128]


def test_a_call_in_which_the_weights_change_saves_nothing(llama: PreTrainedModel) -> None:
    cache, weight = PrefixCache(Pool(), llama), llama.model.layers[2].mlp.up_proj.weight.data[:8]

    class Sync:
        def put(self, tokens: torch.Tensor) -> None:
            if tokens.dim() == 2:
                weight.neg_()

        def end(self) -> None: ...

    cache.generate(**PROMPT, max_new_tokens=4, streamer=Sync())
    weight.neg_()
    assert compare(cache, **PROMPT) == 0


def test_a_weight_that_is_tied_to_another_is_a_change(llama: PreTrainedModel) -> None:
    cache, weights = (
        PrefixCache(Pool(), llama),
        [it.mlp.up_proj.weight for it in llama.model.layers],
    )
    for other in weights[:2]:
        weights[2].data = other.data
        assert [compare(cache, **PROMPT) for _ in range(2)] == [0, 32]


def test_a_weight_that_is_replaced_stays_until_it_has_been_read(llama: PreTrainedModel) -> None:
    walk, weight = _fingerprint._Walk(llama), llama.lm_head.weight
    before = _checksum.of(walk.tensors)
    weight.data = -weight.data
    assert _checksum.of(walk.tensors) == before


def test_another_thread_can_clear_during_any_trial_run(
    llama: PreTrainedModel, monkeypatch: pytest.MonkeyPatch
) -> None:
    """An out-of-memory hook does, while the operator waits for it."""
    llama.model.embed_tokens = Steered(llama.model.embed_tokens, lambda ids: ids == 0)
    cache, run, runs = PrefixCache(Pool(), llama), _cacheable.run, []

    def clear_and_run(*arguments: object) -> None:
        hook = threading.Thread(target=cache.clear)
        hook.start()
        hook.join(10)
        assert not hook.is_alive()
        runs.append(run(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(_cacheable, "run", clear_and_run)
        compare(cache, **PROMPT)
    assert len(runs) > 2
    # A call that was running at a clear saves nothing.
    assert [compare(cache, **PROMPT) for _ in range(2)] == [0, 32]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_finds_no_lock_held(llama: PreTrainedModel) -> None:
    cache, meeting = PrefixCache(pool := Pool(), llama), threading.Barrier(2)

    def hold() -> None:
        with cache._lock, pool._blocks._lock:
            meeting.wait()
            meeting.wait()

    threading.Thread(target=hold).start()
    meeting.wait()
    if not (child := os.fork()):
        os._exit(not all(it._lock.acquire(blocking=False) for it in (cache, pool._blocks)))
    meeting.wait()
    assert os.waitpid(child, 0)[1] == 0


def test_a_stock_model_gets_only_the_short_probe(llama: PreTrainedModel) -> None:
    for model in (llama, peft.get_peft_model(copy.deepcopy(llama), lora()).get_base_model()):
        assert not _fingerprint.take(model).is_foreign


def test_a_released_weight_is_not_read(llama: PreTrainedModel) -> None:
    llama.spare = torch.nn.Linear(2048, 2048)
    llama.spare.weight.untyped_storage().resize_(0)
    cache = PrefixCache(Pool(), llama)
    compare(cache, **PROMPT)
    assert list(cache.stats().plain_reasons) == [
        "the model has a tensor whose bytes cannot be read"
    ]


def test_generate_itself_caches_until_that_is_undone(llama: PreTrainedModel) -> None:
    before, expected = set(vars(llama)), llama.generate(**PROMPT, max_new_tokens=4)
    enable_prefix_cache(llama)
    cache = enable_prefix_cache(llama)
    for _ in range(2):
        assert torch.equal(llama.generate(**PROMPT, max_new_tokens=4), expected)
    assert cache.stats().hit_tokens == 32
    disable_prefix_cache(llama)
    assert (set(vars(llama)), cache.stats().idle_blocks) == (before, 0)
    with pytest.raises(ValueError, match="no prefix cache"):
        disable_prefix_cache(llama)

    llama.generate = cache.generate
    assert torch.equal(llama.generate(**PROMPT, max_new_tokens=4), expected)


def test_a_caching_model_is_saved_copied_and_pickled(
    llama: PreTrainedModel, tmp_path: Path
) -> None:
    cache, file = enable_prefix_cache(llama), io.BytesIO()
    expected = llama.generate(**PROMPT, max_new_tokens=4)
    llama.save_pretrained(tmp_path)
    torch.save(llama, file)
    assert b"device_arena" not in file.getvalue()
    copies = [copy.deepcopy(llama), pickle.loads(pickle.dumps(llama))]
    copies.append(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    llama.lm_head.weight.data.neg_()
    for model in copies:
        assert torch.equal(model.generate(**PROMPT, max_new_tokens=4), expected)
        own = enable_prefix_cache(model)
        assert [compare(own, **PROMPT) for _ in range(2)] == [0, 32]
    assert cache.stats().prompt_tokens == 40


def test_trainer_trains_between_two_calls(llama: PreTrainedModel, tmp_path: Path) -> None:
    cache, ids = enable_prefix_cache(llama), PROMPT["input_ids"][0]
    compare(cache, **PROMPT)
    options = transformers.TrainingArguments(
        tmp_path, max_steps=3, learning_rate=0.02, use_cpu=True
    )
    transformers.Trainer(llama, options, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
    llama.eval()
    assert [compare(cache, **PROMPT) for _ in range(2)] == [0, 32]
