"""Pools that sleep and wake, with PyTorch and NumPy on the CPU."""

import asyncio
import copy
import gc
import io
import os
import pickle
import re
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from test_service import MIB, mib, pool  # noqa: F401
from test_transformers import CONFIGS, build, compare, padded, text
from torch.multiprocessing.reductions import StorageWeakRef

import device_arena.numpy
import device_arena.torch
from device_arena import AsleepError, Error, KvCache, OutOfMemoryError, Pool, Slept, _sleep
from device_arena.transformers import PrefixCache

# ruff: noqa: F811

PROMPT = padded(text(0, 40))


def refused() -> pytest.RaisesExc[RuntimeError]:
    return pytest.raises(RuntimeError, match="asleep")


@pytest.mark.parametrize("is_file", [False, True])
def test_a_cycle_frees_the_room_and_keeps_addresses_and_bytes(
    pool: Pool, tmp_path: Path, is_file: bool
) -> None:
    (folder := tmp_path / "Capitals").mkdir()
    host = Pool(f"file:{folder}" if is_file else "cpu")
    with pool.child() as model:
        weights = mib(48).fill_(7)
    address, slept = weights.data_ptr(), model.sleep(host)
    assert 48 * MIB <= slept.saved_bytes <= slept.freed_bytes <= 50 * MIB
    assert (model.is_asleep, pool.is_asleep, model.sleep(host)) == (True, False, Slept(0, 0))
    stats = model.stats()
    assert (stats.held_bytes, stats.live_bytes) == (0, 48 * MIB)
    assert stats.sleeping_bytes == slept.saved_bytes == host.stats().live_bytes
    with model, refused():
        mib(1)

    other = mib(64)
    with pytest.raises(OutOfMemoryError, match="wake") as refusal:
        model.wake(wait="10ms")
    assert refusal.value.is_temporary
    del other
    with refused():
        weights.max()
    for _ in range(2):
        model.wake()
    assert (weights.data_ptr(), weights.min(), weights.max()) == (address, 7, 7)
    assert host.stats().held_bytes == 0

    assert model.sleep_discarding().saved_bytes == 0
    model.wake()
    assert weights.max() == 0


def test_bad_arguments_and_a_full_target_change_nothing(pool: Pool, tmp_path: Path) -> None:
    with pool.child() as model:
        weights = mib(16).fill_(7)
    with pytest.raises(TypeError, match="sleep_discarding"):
        model.sleep(None)
    with pytest.raises(ValueError, match="itself"):
        model.sleep(model.child())
    with pytest.raises(OutOfMemoryError):
        model.sleep(Pool(limit="8MiB"))
    with pytest.raises(ValueError, match="no addresses"):
        device_arena.torch.use(Pool(f"file:{tmp_path}"))
    assert (model.is_asleep, weights.min(), weights.max()) == (False, 7, 7)


USES: list[Callable[[torch.Tensor], object]] = [
    *(repr, copy.deepcopy, pickle.dumps, numpy.asarray, torch.from_dlpack),
    *(torch.Tensor.clone, torch.Tensor.tolist, torch.Tensor.zero_, torch.Tensor.data_ptr),
    lambda it: it @ it,
    lambda it: it[1, 1].item(),
    lambda it: it.data.view(-1).double(),
    lambda it: torch.cat([it, it]),
    lambda it: torch._foreach_add_([it], 1),
    lambda it: torch.empty(64, 64).copy_(it),
    lambda it: it.copy_(torch.ones(64, 64)),
    lambda it: it.untyped_storage()[0],
    lambda it: it.untyped_storage().resize_(1 << 20),
    lambda it: it.share_memory_(),
    lambda it: torch.save(it, io.BytesIO()),
]


def test_any_use_of_a_sleeping_tensor_raises(pool: Pool) -> None:
    with pool.child() as model:
        tensor = torch.ones(64, 64)
    model.sleep(Pool())
    for use in USES:
        with refused():
            use(tensor)
    assert (tensor.shape, tensor.dtype) == ((64, 64), torch.float32)
    model.wake()
    assert tensor.sum() == 64 * 64


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tensors_are_found_wherever_they_are_kept(pool: Pool) -> None:
    leaf = torch.ones(4, requires_grad=True)
    with pool.child() as model:
        frozen, storage = torch.ones(4), torch.ones(4).untyped_storage()
        sparse, traced = torch.eye(4).to_sparse(), torch.jit.trace(torch.nn.Linear(4, 4), leaf)
        (leaf * 2).sum().backward()
        saving = leaf.exp()
    loss = saving.sum()
    del saving
    gc.freeze()
    try:
        model.sleep(Pool())
    finally:
        gc.unfreeze()
    uses = frozen.sum, storage.tolist, sparse.to_dense, lambda: traced(leaf), loss.backward
    for use in (*uses, lambda: leaf.grad.sum()):
        with refused():
            use()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_sleeps(pool: Pool, layout: torch.layout) -> None:
    with pool.child() as child:
        nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=layout)
    child.sleep(Pool())
    with refused():
        nested.to_padded_tensor(0.0)
    child.wake()
    assert nested.to_padded_tensor(0.0).sum() == 18


def test_a_pool_with_an_mkldnn_tensor_stays_awake(pool: Pool) -> None:
    with pool.child() as child:
        opaque = torch.ones(64, 64).to_mkldnn()
    pool.child().sleep(Pool())
    with pytest.raises(Error, match="mkldnn"):
        child.sleep(Pool())
    assert opaque.to_dense().sum() == 64 * 64


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("way", ["loaded", "frozen", "adopted"])
def test_a_saved_script_sleeps(pool: Pool, tmp_path: Path, way: str) -> None:
    x, path = torch.ones(8), tmp_path / "script"
    saved = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(8, 8)).eval())
    torch.jit.save(torch.jit.freeze(saved) if way == "frozen" else saved, path)
    model = torch.jit.load(path)
    with pool.child() as child:
        if way == "adopted":
            device_arena.torch.adopt(model)
        else:
            model = torch.jit.load(path)
    child.sleep(Pool())
    with refused():
        model(x)
    child.wake()
    assert torch.allclose(model(x), saved(x))


def test_adopt_moves_loaded_weights_and_leaves_an_arrays_memory(pool: Pool, tmp_path: Path) -> None:
    model = torch.nn.Linear(8, 8)
    torch.save(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(torch.load(tmp_path / "weights"), assign=True)
    device_arena.numpy.use(pool)
    model.view = torch.from_numpy(array := numpy.ones(4))
    device_arena.numpy.stop_using(pool)
    with pool.child() as child:
        device_arena.torch.adopt(model)
    assert child.stats().live_bytes == model.weight.nbytes + model.bias.nbytes
    assert model.view.data_ptr() == array.ctypes.data


def test_other_threads_go_on_while_a_pool_falls_asleep(
    pool: Pool, monkeypatch: pytest.MonkeyPatch
) -> None:
    unrelated, sibling, own = mib(1), pool.child(), _sleep._put_to_sleep
    storage, late = StorageWeakRef(unrelated.untyped_storage()), []
    with pool.child() as child:
        weights = mib(1)

    def after_the_others(*arguments: object) -> Slept:
        monkeypatch.undo()
        unrelated.data = mib(1)
        assert not storage.expired()
        sibling.sleep_discarding(), sibling.wake(), child.wake()
        with refused():
            weights.data_ptr()
        late.append(child.wrap(mib)(1))
        return own(*arguments)

    monkeypatch.setattr(_sleep, "_put_to_sleep", after_the_others)
    child.sleep(Pool())
    assert storage.expired()
    for tensor in weights, *late:
        with refused():
            tensor.data_ptr()
    child.wake()
    assert weights.data_ptr() != late[0].data_ptr()


def test_descendants_sleep_too_and_wake_one_by_one(pool: Pool) -> None:
    engine, host, tensors = pool.child(), Pool(), []
    first, second = engine.child(), engine.child()
    for number, child in enumerate((first, second, engine.child())):
        with child:
            tensors.append(mib(4).fill_(number))
    del child

    def awake() -> list[int]:
        found = []
        for tensor in tensors:
            try:
                found.append(int(tensor.max()))
            except RuntimeError:
                continue
        return found

    first.sleep(host)
    assert awake() == [1, 2]
    engine.sleep(host)
    assert awake() == []
    second.wake()
    assert awake() == [1]
    engine.wake()
    assert awake() == [1, 2]
    first.wake()
    assert awake() == [0, 1, 2]


def test_a_tensor_that_is_freed_asleep_takes_its_copy_along(pool: Pool) -> None:
    host = Pool()
    with pool.child() as model:
        kept, cycle = mib(4).fill_(1), [mib(32)]
    cycle.append(cycle)
    model.sleep(host)
    del cycle
    gc.collect()
    pool.trim()
    assert host.stats().live_bytes <= 8 * MIB
    other = mib(48).fill_(2)
    model.wake()
    assert (kept.max(), other.min()) == (1, 2)


def test_an_array_sleeps_too_and_a_tensor_over_it_raises(pool: Pool) -> None:
    device_arena.numpy.use(pool)
    with pool.child() as child:
        array = numpy.full(MIB, 7)
    device_arena.numpy.stop_using(pool)
    tensor = torch.from_numpy(array[5:])
    assert child.sleep(Pool()).saved_bytes >= array.nbytes
    with refused():
        tensor.max()
    child.wake()
    assert array.min() == tensor.max() == 7


def test_a_process_may_end_asleep(run_python: Callable[..., str]) -> None:
    program = """
        import numpy, torch, device_arena.numpy, device_arena.torch
        pool = device_arena.Pool()
        device_arena.torch.use(pool), device_arena.numpy.use(pool)
        with pool.child() as child:
            model, array = torch.nn.Linear(1000, 1000), numpy.ones(1000)
        child.sleep(device_arena.Pool())
        pool.sleep_discarding()
        print("outside until" in pool.report())
    """
    assert run_python(program) == "False\n"


def test_a_waiter_is_served_or_leaves_the_line(pool: Pool) -> None:
    with pool.child() as model:
        weights = mib(40).fill_(7)
    model.sleep(Pool())
    other = [mib(40)]

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model.wake(wait=float("inf"))
    signal.signal(signal.SIGINT, before)
    pool.child(reserve=MIB)

    async def main() -> None:
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(model.wake_async(), 0.05)
        pool.child(reserve=MIB)
        assert model.is_asleep
        asyncio.get_running_loop().call_later(0.05, other.clear)
        await asyncio.gather(model.wake_async(), model.wake_async())
        assert weights.min() == 7
        model.sleep(Pool())
        pool.set_limit("8MiB")
        with pytest.raises(OutOfMemoryError, match="wake"):
            await model.wake_async()

    asyncio.run(main())


def test_a_cancelled_wake_ends_on_a_busy_pool(pool: Pool) -> None:
    with pool.child() as model:
        _weights = mib(40)
    model.sleep_discarding()
    _other = mib(40)

    async def main() -> None:
        waking, end = asyncio.create_task(model.wake_async()), time.monotonic() + 30
        await asyncio.sleep(0.05)
        waking.cancel()
        while not waking.done():
            assert time.monotonic() < end
            mib(4), pool.trim()
            await asyncio.sleep(0.001)
        assert waking.cancelled()

    asyncio.run(main())


def test_the_manuals_update_of_weights_gives_their_logits(pool: Pool) -> None:
    manual = (Path(__file__).parents[3] / "docs/sleep.md").read_text()
    [listing] = (it for it in re.findall(r"```python\n(.*?)```", manual, re.S) if "# ..." in it)
    with pool.child() as child:
        model = build(CONFIGS["full"]())
    trained = copy.deepcopy(model)
    trained.model.embed_tokens.weight.data.neg_()
    exec(listing, {"model": model, "child": child, "trained": trained})
    assert model(**PROMPT).logits.equal(trained(**PROMPT).logits)


def test_a_hook_may_put_another_model_to_sleep(pool: Pool) -> None:
    with pool.child() as idle:
        weights = mib(40).fill_(7)
    pool.on_out_of_memory(lambda _: idle.sleep(Pool()).freed_bytes > 0)
    assert mib(40).fill_(1).max() == 1
    with refused():
        weights.max()
    idle.wake()
    assert weights.min() == 7


@pytest.mark.parametrize("way", ["loaded", "adopted from a file", "adopted from the parent"])
def test_a_model_sleeps_with_its_child(pool: Pool, tmp_path: Path, way: str) -> None:
    model, child = build(CONFIGS["full"]()), pool.child()
    model.save_pretrained(tmp_path)
    expected = model.generate(**PROMPT, max_new_tokens=4)
    if way == "adopted from a file":
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with child:
        if way == "loaded":
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        else:
            device_arena.torch.adopt(model)
        allocations = child.stats().allocations
        device_arena.torch.adopt(model)
    assert child.stats().allocations == allocations
    assert child.sleep(Pool()).saved_bytes >= sum(it.nbytes for it in model.parameters())
    for use in model, model.generate:
        with refused():
            use(**PROMPT, max_new_tokens=1)
    for tensor in (*model.state_dict().values(), *model.buffers()):
        with refused():
            tensor.sum()
    with refused():
        model.save_pretrained(tmp_path / "again")
    child.wake()
    assert model.generate(**PROMPT, max_new_tokens=4).equal(expected)


@pytest.mark.parametrize("sleeps_first", [False, True])
@pytest.mark.parametrize("is_root", [False, True])
def test_a_checkpoint_is_all_that_a_discarded_model_needs(
    pool: Pool, is_root: bool, sleeps_first: bool
) -> None:
    with pool.child() as child, child.child():
        model = build(CONFIGS["full"]())
    checkpoint, sleeper = io.BytesIO(), pool if is_root else child
    torch.save(model.state_dict(), checkpoint)
    with torch.no_grad():
        expected = model(**PROMPT).logits.tolist()
        if sleeps_first:
            sleeper.sleep(Pool())
        sleeper.sleep_discarding()
        sleeper.wake()
        assert not any(it.any() for it in model.parameters())
        model.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))
        assert model(**PROMPT).logits.tolist() == expected


def test_a_discard_keeps_only_a_modules_tensors_that_no_checkpoint_has(pool: Pool) -> None:
    module, other = torch.nn.Module(), pool.child()
    with pool.child() as child, torch.inference_mode():
        module.register_buffer("saved", torch.ones(4))
        module.register_buffer("mask", mib(17).fill_(1), persistent=False)
        module.table, module.replaced = torch.arange(12).reshape(3, 4).T[1:], torch.ones(4)
    child.sleep(Pool())
    with pytest.raises(Error, match="wake the pool before"):
        child.sleep_discarding()
    child.wake()
    child.sleep_discarding()
    module.replaced = torch.full((4,), 2)
    other.sleep_discarding(), other.wake()
    with refused():
        module.table.sum()
    child.wake()
    assert (module.saved.max(), module.mask.min(), module.replaced.min()) == (0, 1, 2)
    assert module.table.tolist() == [[1, 5, 9], [2, 6, 10], [3, 7, 11]]


def test_a_discard_keeps_the_tensors_in_a_modules_lists(pool: Pool) -> None:
    with pool.child() as child:
        module = torch.nn.LSTM(4, 4)
        module.tables = {"short": [(torch.ones(4), "text")], 2: {torch.full((4,), 2)}}
        module.tables["itself"] = module.tables
        module.register_buffer("saved", torch.ones(4))
        module.aliases, module.unregistered = [module.saved], [torch.nn.Parameter(torch.ones(4))]
    child.sleep(Pool())
    child.sleep_discarding()
    child.wake()
    assert (module.tables["short"][0][0].min(), module.tables[2].pop().min()) == (1, 2)
    assert module.unregistered[0].min() == 1
    assert not any(it.any() for it in module.state_dict().values())


@pytest.mark.filterwarnings("ignore")
def test_a_discard_keeps_the_tensors_within_a_modules_attributes(pool: Pool) -> None:
    module = torch.nn.Module()
    with pool.child() as child:
        eye, ones = torch.eye(2), torch.ones(2)
        module.sparse = [eye.to_sparse(), eye.to_sparse_csr()]
        module.quantised = torch.quantize_per_channel(eye, ones, ones.long(), 0, torch.qint8)
        module.function = torch.jit.trace(lambda x, shift=ones + 1: x + shift, ones)
    gc.collect()
    child.sleep_discarding()
    gc.collect()
    with refused():
        module.function(torch.zeros(2))
    child.wake()
    for it in *(it.to_dense() for it in module.sparse), module.quantised.dequantize():
        assert it.tolist() == [[1, 0], [0, 1]]
    assert module.function(torch.zeros(2)).tolist() == [2, 2]


def test_a_wake_just_before_a_second_discard_leaves_it_the_copies(
    pool: Pool, monkeypatch: pytest.MonkeyPatch
) -> None:
    module, own = torch.nn.Module(), _sleep._put_to_sleep
    with pool.child() as parent:
        with parent.child() as child:
            module.table = torch.ones(4)
        with parent.child() as sibling:
            module.other = torch.ones(4)
    parent.sleep_discarding()

    def overtaken(*arguments: object) -> Slept:
        child.wake(), sibling.wake()
        assert module.other.min() == 1
        module.other += 1
        return own(*arguments)

    monkeypatch.setattr(_sleep, "_put_to_sleep", overtaken)
    child.sleep_discarding()
    child.wake()
    assert (module.table.tolist(), module.other.tolist()) == ([1] * 4, [2] * 4)


def test_a_discard_keeps_a_submodule_that_is_not_registered(pool: Pool) -> None:
    with pool.child() as child:
        model, hidden = torch.nn.Sequential(torch.nn.LayerNorm(4)), torch.nn.LayerNorm(4)
        model[0].register_buffer("saved", torch.ones(4))
    other, original = torch.nn.Sequential(hidden), torch.nn.Sequential(model[0])
    model.frozen, model.aliases = [other[0]], [model[0], model[0].saved, original]
    model[0].parent = [model]
    child.sleep_discarding()
    child.wake()
    assert hidden.weight.min() == 1
    assert not any(it.any() for it in model.state_dict().values())


def test_a_plain_sleep_does_not_copy_a_long_list(pool: Pool) -> None:
    module = torch.nn.Module()
    with pool.child() as child:
        module.past = [mib(6).fill_(1) for _ in range(3)]
    child.sleep(Pool())
    with pytest.raises(Error, match="wake the pool before"):
        child.sleep_discarding()
    pool.sleep_discarding(), pool.wake(), child.wake()
    assert [it.min() for it in module.past] == [1, 1, 1]


class Shifted(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.shift = torch.nn.Linear(4, 4), torch.arange(4.0)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(x) + self.shift


class Forking(Shifted):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.jit.wait(torch.jit.fork(self.linear, x))


class Folded(Shifted):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(x) * torch.tensor([1.0, 2.0, 3.0, 4.0])


class Recurrent(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.lstm(x[None])[0]


def quantised(model: torch.nn.Module) -> torch.nn.Module:
    return torch.ao.quantization.quantize_dynamic(model)


SCRIPTS = {
    "traced": lambda: torch.jit.trace(Shifted(), torch.ones(4)),
    "scripted": lambda: torch.jit.script(Shifted()),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(Shifted().eval())),
    "forking": lambda: torch.jit.freeze(torch.jit.script(Forking().eval())),
    "folded": lambda: torch.jit.script(Folded()),
    "quantised": lambda: torch.jit.script(quantised(Shifted())),
    "recurrent": lambda: torch.jit.script(quantised(Recurrent())),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", SCRIPTS)
@pytest.mark.parametrize("calls", [1, 3])
def test_a_checkpoint_is_all_that_a_discarded_torchscript_needs(
    pool: Pool, way: str, calls: int
) -> None:
    x, file = torch.ones(1, 4), io.BytesIO()
    torch.jit.save(SCRIPTS[way](), file)
    with pool.child() as child:
        model = torch.jit.load(io.BytesIO(file.getvalue()))
        expected = [model(x).tolist() for _ in range(calls)][-1]
    gc.collect()
    checkpoint = copy.deepcopy(model.state_dict())
    child.sleep_discarding()
    gc.collect()
    with refused():
        model(x)
    child.wake()
    assert not any(it.any() for it in model.parameters())
    model.load_state_dict(checkpoint)
    assert model(x).tolist() == expected


def test_a_modules_view_of_a_kv_cache_is_not_read(pool: Pool) -> None:
    cache, layer = KvCache(pool, 1, 4096, max_blocks=200), torch.nn.Module()
    layer.keys = torch.from_dlpack(cache.raw_plane(0))
    sequence = cache.lookup()
    sequence.grow(1)
    layer.keys[sequence.table()[0]] = 7
    pool.sleep_discarding()
    pool.wake()
    assert layer.keys[sequence.table()[0]].max() == 0


def test_a_prefix_cache_keeps_its_prefixes_if_the_weights_are_the_same(pool: Pool) -> None:
    engine, host = pool.child(), Pool()
    weights, prefixes = engine.child(), engine.child()
    with weights:
        model = build(CONFIGS["full"]())
    cache = PrefixCache(prefixes, model)
    tensors = list(model.parameters())
    copies = [it.clone() for it in tensors]
    assert compare(cache, **PROMPT) == 0

    engine.sleep(host)
    with refused():
        cache.generate(**PROMPT, max_new_tokens=1)
    engine.wake()
    assert compare(cache, **PROMPT) == 32

    engine.sleep(host)
    weights.wake()
    model.model.embed_tokens.weight.data.neg_()
    assert compare(cache, **PROMPT) == 0
    assert cache.stats().plain_reasons == {"the cache's pool is asleep": 2}
    engine.wake()
    assert [compare(cache, **PROMPT) for _ in range(2)] == [0, 32]

    model.model.embed_tokens.weight.data.neg_()
    compare(cache, **PROMPT)
    engine.sleep_discarding()
    engine.wake()
    for tensor, saved in zip(tensors, copies, strict=True):
        tensor.data.copy_(saved)
    assert [compare(cache, **PROMPT) for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("save_prefixes", [False, True])
def test_a_kv_cache_sleeps_with_its_sequences(pool: Pool, save_prefixes: bool) -> None:
    child, prompt = pool.child(), list(range(33))
    cache = KvCache(child, 1, 64, save_prefixes=save_prefixes)
    plane, raw = cache.plane(0), torch.from_dlpack(cache.raw_plane(0))
    with cache.lookup(prompt) as idle:
        idle.grow(32)
        idle.publish(prompt[:32])
    sequence = cache.lookup()
    sequence.grow(5)
    plane[sequence] = 7
    block = sequence.table()[0]
    child.sleep(Pool())
    for use in lambda: plane[sequence], lambda: plane.__setitem__(sequence, 1):
        with pytest.raises(AsleepError):
            use()
    with refused():
        raw[block].sum()
    child.wake()
    assert plane[sequence].min() == raw[block, :5].max() == 7
    assert cache.peek(prompt) == 32 * save_prefixes
