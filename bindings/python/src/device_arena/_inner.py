"""The tensors that PyTorch keeps in C++ for an object, of which Python may have no object yet."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

SCRIPTS = (torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.ScriptObject)

_PARTS = (
    *("_indices", "_values", "values"),
    *("crow_indices", "col_indices", "ccol_indices", "row_indices"),
    *("_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets"),
    *("q_per_channel_scales", "q_per_channel_zero_points"),
)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """A subclass that wraps tensors has them as attributes."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def of_tensor(it: torch.Tensor) -> Iterator[torch.Tensor]:
    """Those within a sparse, nested or quantised one. A wrapper would make new ones without end."""
    if not is_wrapper(it) and (it.layout != torch.strided or it.is_nested or it.is_quantized):
        for name in _PARTS:
            with contextlib.suppress(RuntimeError), torch.no_grad():
                yield getattr(it, name)()


def of_script(it: Any) -> Iterator[object]:
    """The attributes and constants of one of `SCRIPTS`, some of them in lists."""
    if isinstance(it, torch.jit.ScriptModule):
        yield torch._C._jit_debug_module_iterators(it._c)["named_attributes"]
        for name in it._c._method_names():
            yield from _constants(it._c._get_method(name).inlined_graph)
        yield from _folded(it._c)
    elif isinstance(it, torch.jit.ScriptFunction):
        yield from _constants(it.inlined_graph)
        yield from _folded(it)
    elif it._type().qualified_name().startswith("__torch__.torch.classes.quantized."):
        if it._has_method("bias"):
            yield it.bias()
    elif it._type().qualified_name() == "__torch__.torch.classes.rnn.CellParamsBase":
        yield it.__getstate__()


def state_of_script(module: torch.jit.ScriptModule) -> list[torch.Tensor]:
    """The tensors that are in its checkpoint."""
    tables = torch._C._jit_debug_module_iterators(module._c)
    return [it for _, it in (*tables["named_parameters_r"], *tables["named_buffers_r"])]


def forget_single_call(module: torch.jit.ScriptModule) -> None:
    """Drops what the optimiser has computed ahead and does not show yet. No thread is in a call."""
    try:
        module._c.get_debug_state()
    except RuntimeError:
        module._c._get_method("forward")._debug_flush_compilation_cache()


def _folded(script: Any) -> Iterator[object]:
    """What the optimiser has computed ahead. PyTorch raises until it has had two calls."""
    with contextlib.suppress(RuntimeError):
        state = script.get_debug_state()
        for plan in state.execution_plans.values():
            yield from _constants(plan.graph)


def _constants(graph: Any) -> Iterator[object]:
    for node in graph.nodes():
        # `torch.jit.load` leaves the places in the source packed, in a block of the pool, until an
        # error names one. This unpacks them.
        node.sourceRange()
        if node.kind() == "prim::Constant":
            yield node.output().toIValue()
        for block in node.blocks():
            yield from _constants(block)
        if node.hasAttribute("Subgraph"):
            yield from _constants(node.g("Subgraph"))
