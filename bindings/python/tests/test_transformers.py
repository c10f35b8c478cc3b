"""`PrefixCache` on small random models. What `model.generate` gives is what is right."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedModel

import device_arena.torch
from device_arena import KvCache, Pool, _layers
from device_arena.transformers import PrefixCache

MIB = 1 << 20
PAD = 0
SIZES = {
    **{"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.3},
}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
CONFIGS = {
    "full": lambda: transformers.LlamaConfig(**SIZES),
    "windowed": lambda: transformers.MistralConfig(**SIZES, sliding_window=5),
    "mixed": lambda: transformers.Gemma3TextConfig(**SIZES, sliding_window=24, layer_types=MIXED),
    "learned positions": lambda: transformers.GPT2Config(**SIZES),
}


def build(config: transformers.PreTrainedConfig) -> PreTrainedModel:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module", params=CONFIGS)
def model(request: pytest.FixtureRequest) -> PreTrainedModel:
    return build(CONFIGS[request.param]())


@pytest.fixture
def llama() -> PreTrainedModel:
    return build(CONFIGS["full"]())


class Streamer(list):
    def put(self, tokens: torch.Tensor) -> None:
        self.append(tokens.tolist())

    def end(self) -> None:
        self.append("end")


def text(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(2, 99), k=length)


def padded(*prompts: list[int]) -> dict[str, torch.Tensor]:
    width = max(map(len, prompts))
    ids = torch.tensor([[PAD] * (width - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def compare(cache: PrefixCache, name_space: str | None = None, **arguments: object) -> int:
    """Checks the tokens and the logits against a plain `generate`, and gives the tokens hit."""
    arguments = {"max_new_tokens": 4, **arguments}
    arguments |= {"return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(1)
    expected, before = cache._plain(**arguments), cache.stats().hit_tokens
    torch.manual_seed(1)
    output = cache.generate(**arguments, name_space=name_space)
    assert output.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-3, rtol=1e-3)
    return cache.stats().hit_tokens - before


def test_a_shared_prefix_is_not_computed_again(model: PreTrainedModel) -> None:
    cache, system = PrefixCache(Pool(), model), text(0, 100)
    assert compare(cache, **padded(system + text(1, 60))) == 0
    assert compare(cache, **padded(system + text(2, 7))) == 96
    with torch.profiler.profile(record_shapes=True) as profile:
        cache.generate(torch.tensor([system]), max_new_tokens=2)
    widths = [it.input_shapes[1][1] for it in profile.events() if it.name == "aten::embedding"]
    assert (max(widths), widths[-1]) == (4, 1)
    assert compare(cache, **padded(system[:96])) == 80
    assert (cache.stats().live_blocks, cache.stats().plain_calls) == (0, 0)


def test_the_next_turn_of_a_chat_finds_the_reply(model: PreTrainedModel) -> None:
    cache = PrefixCache(Pool(), model)
    arguments = {"max_new_tokens": 150, "suppress_tokens": [PAD]}
    [chat] = cache.generate(**padded(text(0, 27)), **arguments).tolist()
    assert compare(cache, **padded(chat + text(1, 5))) == 176
    assert compare(cache, **padded(chat[:140])) == 128


def test_the_cache_in_the_output_is_as_a_plain_call_leaves_it(model: PreTrainedModel) -> None:
    cache = PrefixCache(Pool(), model)
    arguments = {**padded(text(0, 50)), "max_new_tokens": 5, "return_dict_in_generate": True}
    *_, expected = model.generate(**arguments).values()
    for _ in range(2):
        *_, output = cache.generate(**arguments).values()
        assert list(map(type, output.layers)) == list(map(type, expected.layers))
        torch.testing.assert_close(list(output), list(expected), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"prefill_chunk_size": 10},
        {"repetition_penalty": 1.5, "eos_token_id": list(range(2, 30))},
    ],
    ids=str,
)
def test_padded_batches_in_each_mode(model: PreTrainedModel, options: dict[str, object]) -> None:
    cache, system = PrefixCache(Pool(), model), text(0, 70)
    if "prefill_chunk_size" in options and transformers.__version__.startswith("5.17."):
        assert [compare(cache, **padded(system), **options) for _ in range(2)] == [0, 0]
        return
    first = padded(system + text(1, 9), system + text(2, 30), text(3, 40))
    assert compare(cache, **first, **options) == 0
    # The longest row has 64 columns in the cache. The others have 3 and 50 of padding.
    second = padded(system + text(4, 20), system + text(5, 17), text(3, 40))
    assert compare(cache, **second, **options) == 64 + 61 + 14
    assert compare(cache, **padded(system + text(2, 30))) == 96


def test_random_batches_under_a_tight_limit(
    model: PreTrainedModel, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(_layers, "_STAGING_BYTES", 4000)
    choose, pool = random.Random(0), Pool(limit=96 << 10)
    cache = PrefixCache(pool, model, block_tokens=4)
    for step in range(30):
        prompts = [
            text(choose.randrange(3), choose.randrange(1, 90)) + text(step, choose.randrange(20))
            for _ in range(choose.randrange(1, 4))
        ]
        compare(cache, inputs=padded(*prompts)["input_ids"])
    assert cache.stats().hit_tokens > 100
    assert cache.stats().evictions > 0


def test_a_lower_tier_keeps_what_is_evicted(model: PreTrainedModel) -> None:
    near = Pool(limit=MIB)
    cache = PrefixCache(near, model, spill_to=Pool())
    compare(cache, **padded(text(0, 100)))
    KvCache(near, 1, MIB // 16).lookup().grow(16)
    assert cache.stats().idle_blocks == 0
    assert compare(cache, **padded(text(0, 100))) == 96
    assert cache.stats().lower_hit_tokens > 0


def test_a_full_pool_fails_no_request(llama: PreTrainedModel) -> None:
    pool = Pool(limit=MIB)
    cache, _everything = PrefixCache(pool, llama), pool.child(reserve=MIB)
    assert [compare(cache, **padded(text(0, 50))) for _ in range(2)] == [0, 0]


def test_threads_share_the_cache(model: PreTrainedModel) -> None:
    cache = PrefixCache(Pool(limit=256 << 10), model)
    prompts = [padded(text(number % 3, 80) + text(number, number)) for number in range(24)]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda it: cache.generate(**it, max_new_tokens=4), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert torch.equal(output, model.generate(**prompt, max_new_tokens=4))
    assert cache.stats().hit_tokens > 0


def test_a_streamer_and_a_criterion_see_what_they_would(llama: PreTrainedModel) -> None:
    cache, streams = PrefixCache(Pool(), llama), []
    criteria = transformers.StoppingCriteriaList([lambda ids, _: torch.tensor([ids.shape[1] > 44])])
    config = transformers.GenerationConfig(max_new_tokens=20)
    for generate in (llama.generate, cache.generate, cache.generate):
        streams.append(Streamer())
        generate(torch.tensor([text(0, 40)]), config, None, criteria, streamer=streams[-1])
    assert streams[0] == streams[1] == streams[2]
    assert (len(streams[0]), len(criteria), cache.stats().hit_tokens) == (7, 1, 32)


def test_name_spaces_share_nothing_and_are_cleared_apart(llama: PreTrainedModel) -> None:
    cache, prompt = PrefixCache(Pool(), llama), padded(text(0, 40))
    assert [compare(cache, name, **prompt) for name in ("a", "b", None, "a")] == [0, 0, 0, 32]
    cache.clear("a")
    assert [compare(cache, name, **prompt) for name in ("a", "b")] == [0, 32]

    cache.clear()
    cache.generate(**prompt, max_new_tokens=3, logits_processor=[lambda _, it: cache.clear() or it])
    assert cache.stats().idle_blocks == 0


@pytest.mark.parametrize(
    "extra",
    [
        {"inputs_embeds": torch.linspace(-1, 1, 40 * 32).reshape(1, 40, 32)},
        {"position_ids": torch.arange(0, 80, 2)[None]},
        {"attention_mask": torch.tensor([[1] * 37 + [0] * 3])},
        {"attention_mask": torch.tensor([[1] * 5 + [0] * 3 + [1] * 32])},
        {"output_hidden_states": True},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=lambda it: next(iter(it)),
)
def test_other_calls_neither_read_nor_write_the_cache(
    llama: PreTrainedModel, extra: dict[str, object]
) -> None:
    cache, prompt = PrefixCache(Pool(), llama), padded(text(0, 40))
    hits = [compare(cache, **prompt | it) for it in (extra, {}, extra, {})]
    assert (hits, cache.stats().plain_calls) == ([0, 0, 0, 32], 2)


def test_autocast_and_training_get_a_plain_call(llama: PreTrainedModel) -> None:
    cache, prompt = PrefixCache(Pool(), llama), padded(text(0, 40))
    compare(cache, **prompt)
    with torch.autocast("cpu"):
        assert compare(cache, **prompt) == 0
    llama.train()
    assert compare(cache, **prompt) == 0
    reasons = {"autocast is on": 1, "the model is in training mode": 1}
    assert cache.stats().plain_reasons == reasons


def test_a_setting_that_is_none_overrides_the_models() -> None:
    model = build(transformers.LlamaConfig(**SIZES | {"eos_token_id": PAD}))
    cache, ids = PrefixCache(Pool(), model), torch.tensor([[*text(0, 10), PAD, *text(1, 30)]])
    hits = [compare(cache, inputs=ids, **it) for it in ({"eos_token_id": None}, {}, {})]
    assert hits == [0, 0, 32]


@pytest.mark.parametrize(("known", "layers"), [(1000, 12), (16, 2)], ids=["copy", "mask"])
def test_a_hit_fails_no_request_that_a_plain_call_serves(known: int, layers: int) -> None:
    pool, streams = Pool(limit="64MiB"), [Streamer(), Streamer()]
    sizes = {"num_hidden_layers": layers, "head_dim": 32, "num_key_value_heads": 4}
    model, prompt = build(transformers.LlamaConfig(**SIZES | sizes)), padded(text(0, 1000))
    device_arena.torch.use(pool)
    try:
        cache = PrefixCache(pool, model)
        cache.generate(**padded(text(0, known)), max_new_tokens=1)
        with pool.child() as request:
            model.generate(**prompt, max_new_tokens=3, streamer=streams[0])
        pool.set_limit(int(request.stats().held_peak * 1.3))
        cache.generate(**prompt, max_new_tokens=3, streamer=streams[1])
    finally:
        device_arena.torch.stop_using(pool)
    assert streams[0] == streams[1]
    assert cache.stats().plain_reasons == {"there was no room to use the cache": 1}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (transformers.Lfm2Config(**SIZES, full_attn_idxs=[1]), "kind 'conv'"),
        (
            transformers.LlamaConfig(
                **SIZES, rope_parameters={"rope_type": "dynamic", "factor": 2.0}
            ),
            "changes with the length",
        ),
        (transformers.Gemma3TextConfig(**SIZES, use_bidirectional_attention=True), "later ones"),
        (transformers.DogeConfig(**SIZES, keep_window_size=8), "window depends"),
        (transformers.MoshiConfig(**SIZES, ffn_dim=48, sliding_window=8), "window depends"),
        (
            transformers.XLMConfig(vocab_size=99, emb_dim=32, n_layers=1, n_heads=4),
            "adds a token|no argument",
        ),
    ],
    ids=["convolution", "dynamic rope", "bidirectional", "Doge", "Moshi", "XLM"],
)
def test_other_models_get_a_warning_and_a_plain_call(
    config: transformers.PreTrainedConfig, cause: str
) -> None:
    with pytest.warns(UserWarning, match=cause):
        cache = PrefixCache(Pool(), build(config))
    assert [compare(cache, **padded(text(0, 40))) for _ in range(2)] == [0, 0]


def test_a_model_with_no_list_of_layers_gets_a_plain_call() -> None:
    part = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    part |= {"num_attention_heads": 4, "hidden_size_global": 32}
    parts = {f"{it}_config": dict(part) for it in ("patcher", "encoder", "decoder", "global")}
    model = build(transformers.BltConfig(**parts, encoder_hash_byte_group_vocab=50))
    with pytest.warns(UserWarning, match="no prefix cache"):
        cache = PrefixCache(Pool(), model)
    assert compare(cache, **padded(text(0, 40)), use_cache=False) == 0


def test_bad_arguments_say_why(llama: PreTrainedModel) -> None:
    with pytest.raises(TypeError, match="Pool"):
        PrefixCache(llama, Pool())
    with pytest.raises(TypeError, match="name_space is 7"):
        PrefixCache(Pool(), llama).generate(**padded([5]), name_space=7)
    with pytest.raises(ValueError, match="max_new_token'"):
        PrefixCache(Pool(), llama).generate(**padded([5]), max_new_token=7)
    with pytest.raises(ValueError, match="model is on meta"):
        PrefixCache(Pool(), llama.to("meta"))
