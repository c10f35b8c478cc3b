"""transformers and accelerate."""

from pathlib import Path

import pytest
import torch
from tensors import MIB, empty, limit_to


def test_a_model_is_loaded_onto_the_gpu(tmp_path: Path) -> None:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=100, hidden_size=64, intermediate_size=128, num_hidden_layers=2
    )
    saved = transformers.LlamaForCausalLM(config)
    saved.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map="cuda", use_kernels=False
    )
    for loaded, weight in zip(model.parameters(), saved.parameters(), strict=True):
        assert loaded.is_cuda
        assert torch.equal(loaded.cpu(), weight)
    assert torch.cuda.memory_allocated() >= sum(weight.nbytes for weight in saved.parameters())


@pytest.mark.pool
def test_an_automatic_device_map_keeps_to_the_limit(tmp_path: Path) -> None:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=100, hidden_size=256, intermediate_size=512, num_hidden_layers=8
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    limit_to(12 * MIB)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map="auto", use_kernels=False
    )
    assert sum(weight.nbytes for weight in model.parameters()) > 20 * MIB
    assert 0 < torch.cuda.memory_allocated() <= 12 * MIB


def test_accelerate_finds_a_batch_size_that_fits() -> None:
    from accelerate.utils import find_executable_batch_size

    limit_to(40 * MIB)

    @find_executable_batch_size(starting_batch_size=128)
    def train(batch_size: int) -> int:
        return empty(batch_size * MIB).nbytes

    assert 20 * MIB <= train() <= 40 * MIB
