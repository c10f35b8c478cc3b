"""Weights that were made or mapped before PyTorch had the pool."""

from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import nn

import device_arena.torch
from device_arena import Pool

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _made_elsewhere() -> None:
    device_arena.torch.use(Pool())


def adopt(module: nn.Module, limit: int | None = None) -> Pool:
    pool = Pool(limit=limit)
    device_arena.torch.use(pool)
    device_arena.torch.adopt(module)
    return pool


def test_ties_views_and_optimisers_survive() -> None:
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8, bias=False))
    model[1].weight = model[0].weight
    model.alias = nn.Parameter(model[0].weight.data[2:].t())
    whole = torch.arange(1000, dtype=torch.uint8)
    model.bytes, model.words = nn.Buffer(whole[3:13]), nn.Buffer(whole[8:24].view(torch.int32))
    model.far, model.sparse = whole[900:901].expand(5), nn.Buffer(torch.eye(2).to_sparse())
    with torch.inference_mode():
        model.frozen = nn.Buffer(torch.ones(2))
    model.shared = nn.Buffer(torch.ones(9).share_memory_())
    optimiser = torch.optim.SGD(model.parameters(), lr=1)
    before = {name: it.to_dense().tolist() for name, it in model.state_dict().items()}

    pool = adopt(model)
    assert (pool.stats().live_blocks, pool.stats().live_bytes) == (4, 128 + 24 + 1 + 8)
    allocations = pool.stats().allocations
    device_arena.torch.adopt(model)
    assert pool.stats().allocations == allocations
    assert {name: it.to_dense().tolist() for name, it in model.state_dict().items()} == before
    assert (model.far.tolist(), model.shared.is_shared()) == ([900 % 256] * 5, True)

    model(torch.arange(8)).sum().backward()
    optimiser.step()
    assert model[1].weight.tolist() != before["0.weight"]
    assert torch.equal(model.alias, model[1].weight[2:].t())
    model.words.zero_()
    assert model.bytes.tolist() == [3, 4, 5, 6, 7, 0, 0, 0, 0, 0]


def test_a_module_that_does_not_fit_still_works() -> None:
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    expected = model(torch.ones(512)).tolist()
    with pytest.raises(torch.OutOfMemoryError):
        adopt(model, limit=5 * MIB // 2)
    assert model(torch.ones(512)).tolist() == expected


def test_changes_to_a_mapped_file_are_not_lost(tmp_path: Path) -> None:
    (tmp_path / "file").write_bytes(bytes(MIB))
    whole, module = torch.from_file(str(tmp_path / "file"), size=MIB // 4), nn.Module()
    module.first, module.second = whole.fill_(7)[:-3], whole[-3:]
    assert adopt(module).stats().live_bytes == MIB
    assert whole.min() == module.first.min() == module.second.min() == 7


@pytest.mark.parametrize("mapped", [True, False])
def test_little_more_than_one_tensor_is_needed_meanwhile(
    run_python: Callable[..., str], tmp_path: Path, mapped: bool
) -> None:
    program = f"""
        import re, torch, device_arena.torch
        from pathlib import Path

        def status(name):
            return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

        torch.save([torch.ones(1 << 20) for _ in range(50)], "{tmp_path}/weights")
        model = torch.nn.ParameterList(torch.load("{tmp_path}/weights", mmap={mapped}))
        assert all(weight.min() == 1 for weight in model)
        pool = device_arena.Pool()
        device_arena.torch.use(pool)
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        device_arena.torch.adopt(model)
        print(pool.stats().live_bytes >> 20, (status("VmHWM") - before) >> 10)
    """
    moved, extra = map(int, run_python(program).split())
    assert moved == 200
    assert extra < 20


def test_a_released_storage_is_left_alone(run_python: Callable[..., str]) -> None:
    program = """
        import torch, device_arena.torch
        pool, layer = device_arena.Pool(), torch.nn.Linear(2048, 2048)
        layer.part = layer.weight.detach()[5:]
        layer.weight.untyped_storage().resize_(0)
        device_arena.torch.use(pool)
        device_arena.torch.adopt(layer)
        assert layer.weight.untyped_storage().nbytes() == 0
        assert pool.stats().live_bytes == layer.bias.nbytes
    """
    run_python(program)
