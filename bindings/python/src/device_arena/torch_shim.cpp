// Pools as PyTorch's allocators. torch.py calls the exported functions, one thread at a time.
//
// Nothing here is ever destroyed, since tensors are still being freed while the process exits.
#include <c10/core/CPUAllocator.h>

#include <atomic>

#include "device_arena.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// The library is not linked, so that the cached shim serves whichever copy Python has loaded.
decltype(&da_pool_alloc_on) pool_alloc_on;
decltype(&da_pool_use_on) pool_use_on;
decltype(&da_pool_free) pool_free;
decltype(&da_last_error) last_error;

// A pool that PyTorch has been given. Entries are only added, so readers need no lock.
struct Entry {
    const da_pool *pool;
    const Entry *earlier;
    int gpu;
    // Where a GPU pool's addresses start.
    uintptr_t start;
};

std::atomic<const Entry *> cpu_pools, gpu_pools;

// Frees what PyTorch's own allocator served.
c10::DeleterFnPtr former_deleter;

void check(da_status status) {
    const bool refused = status == DA_OUT_OF_MEMORY || status == DA_OVERFLOW;
    TORCH_CHECK_WITH(OutOfMemoryError, !refused, last_error());
    TORCH_CHECK(status == DA_OK, last_error());
}

// oneDNN frees its buffers through whichever allocator is current, so any block can come here.
void free_on_cpu(void *block) {
    if (!block) return;
    c10::profiledCPUMemoryReporter().Delete(block);
    for (const Entry *entry = cpu_pools; entry; entry = entry->earlier) {
        if (pool_free(entry->pool, block) == DA_OK) return;
    }
    if (former_deleter) former_deleter(block);
}

struct CpuAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        void *block = nullptr;
        if (size > 0) {
            const da_status status = pool_alloc_on(cpu_pools.load()->pool, size, 0, nullptr, &block);
            if (status != DA_OK) c10::profiledCPUMemoryReporter().OutOfMemory(size);
            check(status);
            c10::profiledCPUMemoryReporter().New(block, size);
        }
        return {block, block, free_on_cpu, c10::Device(c10::DeviceType::CPU)};
    }

    c10::DeleterFnPtr raw_deleter() const override { return free_on_cpu; }

    void copy_data(void *target, const void *source, size_t size) const override {
        default_copy_data(target, source, size);
    }
};

// The only GPU pool that can have issued `block`: the one that starts closest below it.
const da_pool *gpu_pool_below(const void *block) {
    const Entry *closest = nullptr;
    for (const Entry *entry = gpu_pools; entry; entry = entry->earlier) {
        const bool below = entry->start <= reinterpret_cast<uintptr_t>(block);
        if (below && (!closest || closest->start < entry->start)) closest = entry;
    }
    return closest ? closest->pool : nullptr;
}

} // namespace

EXPORT void use_library(decltype(pool_alloc_on) alloc_on, decltype(pool_use_on) use_on,
                        decltype(pool_free) free, decltype(last_error) error) {
    pool_alloc_on = alloc_on, pool_use_on = use_on, pool_free = free, last_error = error;
}

// Gives the allocator, or null if PyTorch has not taken it.
EXPORT c10::Allocator *use_on_cpu(const da_pool *pool) {
    static CpuAllocator *const allocator = new CpuAllocator;
    const Entry *latest = cpu_pools;
    if (!latest) former_deleter = c10::GetCPUAllocator()->raw_deleter();
    if (!latest || latest->pool != pool) cpu_pools = new Entry{pool, latest, -1, 0};
    c10::SetCPUAllocator(allocator, 1);
    return c10::GetCPUAllocator() == allocator ? allocator : nullptr;
}

EXPORT void use_on_gpu(const da_pool *pool, int gpu, uintptr_t start) {
    gpu_pools = new Entry{pool, gpu_pools, gpu, start};
}

// The rest is what CUDAPluggableAllocator takes. NOT YET RUN ON A GPU.

EXPORT void *cuda_alloc(size_t size, int gpu, void *stream) {
    const Entry *entry = gpu_pools;
    while (entry && entry->gpu != gpu) entry = entry->earlier;
    TORCH_CHECK(entry, "device_arena.torch.use has not been given a pool for cuda:", gpu);
    void *block = nullptr;
    if (size > 0) check(pool_alloc_on(entry->pool, size, 0, stream, &block));
    return block;
}

// This runs in destructors, and so cannot throw.
EXPORT void cuda_free(void *block, size_t, int, void *) {
    if (block) pool_free(gpu_pool_below(block), block);
}

EXPORT void cuda_record_stream(void *block, void *stream) {
    const da_status status = pool_use_on(gpu_pool_below(block), block, stream);
    // PyTorch also reports tensors over memory that is not the allocator's, as from_blob makes.
    if (status != DA_INVALID_INPUT) check(status);
}
