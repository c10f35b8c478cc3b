// Pools behind PyTorch's CUDAPluggableAllocator. NOT YET RUN ON A GPU.
#include <atomic>

#include "library.h"

namespace {

// A pool that PyTorch has been given. Entries are only added, so readers need no lock.
struct Entry {
    const da_pool *pool;
    Addresses addresses;
    int gpu;
    const Entry *earlier;
};

std::atomic<const Entry *> latest;

const da_pool *pool_around(const void *block) {
    const Entry *entry = latest;
    while (entry && !entry->addresses.contain(block)) entry = entry->earlier;
    return entry ? entry->pool : nullptr;
}

} // namespace

EXPORT void use_pool(const da_pool *pool, int gpu) {
    latest = new Entry{pool, Addresses(pool), gpu, latest};
}

EXPORT void *cuda_alloc(size_t size, int gpu, void *stream) {
    const Entry *entry = latest;
    while (entry && entry->gpu != gpu) entry = entry->earlier;
    TORCH_CHECK(entry, "device_arena.torch.use has not been given a pool for cuda:", gpu);
    void *block = nullptr;
    if (size == 0) return block;
    const da_status status = DA(da_pool_alloc_on)(entry->pool, size, 0, stream, &block);
    if (is_refusal(status)) refuse("CUDA", DA(da_last_error)());
    return check(status), block;
}

EXPORT void cuda_free(void *block, size_t, int, void *) {
    if (block) DA(da_pool_free)(pool_around(block), block);
}

EXPORT void cuda_record_stream(void *block, void *stream) {
    if (const da_pool *pool = pool_around(block)) check(DA(da_pool_use_on)(pool, block, stream));
}
