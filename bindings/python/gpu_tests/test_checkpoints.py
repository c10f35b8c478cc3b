"""What `torch.compile(mode="reduce-overhead")` asks of an allocator."""

from collections.abc import Callable

import torch
from tensors import filled, values
from torch.cuda import CUDAGraph, graph


def test_a_checkpoint_brings_back_its_blocks_and_frees_the_others() -> None:
    x, first, second, third = filled(1), CUDAGraph(), CUDAGraph(), CUDAGraph()
    with graph(first):
        outputs = [x.clone(), x[:1000].clone(), x.clone()]
    del outputs[0]
    addresses, pool = {output.data_ptr() for output in outputs}, first.pool()
    checkpoint = torch._C._cuda_getCheckpointState(0, pool)
    allocated = torch.cuda.memory_allocated()
    outputs.clear()
    with graph(second, pool=pool):
        stale = torch.cat([x] * 3)
    assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, addresses)

    torch._C._cuda_setCheckpointPoolState(0, checkpoint, [stale.untyped_storage()._cdata], [])
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, addresses)
    assert torch.cuda.memory_allocated() == allocated
    with graph(third, pool=pool):
        later = [x.clone() for _ in range(4)]
    assert not addresses & {tensor.data_ptr() for tensor in later}
    third.replay()
    assert values(later[0]) == {1}
    for address in addresses:
        torch.cuda.caching_allocator_delete(address)


def test_a_tree_of_graphs_takes_both_branches(run_python: Callable[[str], str]) -> None:
    """The trees check the pool's live blocks against their own, and read its snapshots."""
    program = """
        import torch
        from torch._inductor import config, cudagraph_trees

        config.triton.slow_path_cudagraph_asserts = config.triton.fast_path_cudagraph_asserts = True

        x = torch.zeros(1000).cuda()

        def graphed(work, outputs=1, static=()):
            def model(inputs):
                [x] = inputs
                inputs.clear()
                return work(x)

            return cudagraph_trees.cudagraphify_impl(
                model, [x], static, device_index=0, is_backward=False,
                is_inference=True, stack_traces=[None] * outputs,
            )

        trunk = graphed(lambda x: [x.clone().clone(), x.clone()], 2, static=(0,))
        branches = [graphed(lambda x: [x.clone()]), graphed(lambda x: [x.clone().clone()])]
        for step, branch in enumerate([0, 0, 0, 1, 1, 1, 0, 1]):
            torch.compiler.cudagraph_mark_step_begin()
            data = torch.arange(1000.0) + step
            left, right = trunk([x.copy_(data)])
            [leaf] = branches[branch]([left])
            assert all(torch.equal(it.cpu(), data) for it in (left, right, leaf))
            del left, right, leaf
        print(cudagraph_trees.get_container(0).tree_manager.debug_checkpointing_counter > 0)
    """
    assert run_python(program) == "True\n"
