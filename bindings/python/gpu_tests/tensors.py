"""Tensors that are made and read by copies alone."""

import torch

MIB = 1 << 20


def empty(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def filled(value: int, size: int = MIB) -> torch.Tensor:
    return torch.full((size,), value, dtype=torch.uint8).cuda()


def values(tensor: torch.Tensor) -> set[int]:
    return set(tensor.cpu().bincount().nonzero().flatten().tolist())


def limit_to(size: int) -> None:
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((size + 1) / total)


def delay() -> None:
    """Keeps the current stream busy for a tenth of a second or so."""
    torch.cuda._sleep(200_000_000)
