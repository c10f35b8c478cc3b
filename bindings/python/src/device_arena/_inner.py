"""The values that a TorchScript module keeps in C++, of which Python may have no object yet."""

import contextlib
from collections.abc import Iterator

import torch


def values(module: torch.jit.ScriptModule) -> Iterator[object]:
    """Its attributes, with its parameters and buffers, and the constants of its methods."""
    yield torch._C._jit_debug_module_iterators(module._c)["named_attributes"]
    for name in module._c._method_names():
        graph = module._c._get_method(name).inlined_graph
        yield [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
        # `torch.jit.load` leaves the places in the source packed, in a block of the pool, until an
        # error names one. To print the graph unpacks them. That fails if a constant sleeps.
        with contextlib.suppress(RuntimeError):
            str(graph)


def state(module: torch.jit.ScriptModule) -> list[object]:
    """The tensors that are in its checkpoint."""
    tables = torch._C._jit_debug_module_iterators(module._c)
    return [it for _, it in (*tables["named_parameters_r"], *tables["named_buffers_r"])]
