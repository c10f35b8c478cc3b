// A pool as PyTorch's CPU allocator. torch.py calls the exported functions, one thread at a time.
#include <c10/core/CPUAllocator.h>

#include <atomic>

#include "library.h"

namespace {

// A pool that PyTorch has been given. Entries are only added, so readers need no lock.
struct Entry {
    const da_pool *pool;
    Addresses addresses;
    const Entry *earlier;
};

std::atomic<const Entry *> latest;

// Frees what PyTorch's own allocator served.
c10::DeleterFnPtr former_deleter;

// The pool for the calling thread's next tensor.
const da_pool *choose_pool() { return latest.load()->pool; }

// oneDNN frees its buffers through whichever allocator is current, so any block can come here.
void free_block(void *block) {
    if (!block) return;
    const Entry *entry = latest;
    while (entry && !entry->addresses.contain(block)) entry = entry->earlier;
    if (!entry) return former_deleter ? former_deleter(block) : void();
    c10::profiledCPUMemoryReporter().Delete(block);
    // This runs in destructors, and so cannot throw.
    if (DA(da_pool_free)(entry->pool, block) != DA_OK) TORCH_WARN(DA(da_last_error)());
}

struct CpuAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        void *block = nullptr;
        if (size > 0) {
            const da_status status = DA(da_pool_alloc)(choose_pool(), size, 0, &block);
            if (is_refusal(status)) {
                c10::profiledCPUMemoryReporter().OutOfMemory(size);
                refuse("CPU", DA(da_last_error)());
            }
            check(status);
            c10::profiledCPUMemoryReporter().New(block, size);
        }
        return {block, block, free_block, c10::Device(c10::DeviceType::CPU)};
    }

    c10::DeleterFnPtr raw_deleter() const override { return free_block; }

    void copy_data(void *target, const void *source, size_t size) const override {
        default_copy_data(target, source, size);
    }
};

} // namespace

// Gives the allocator, or null if PyTorch has not taken it.
EXPORT c10::Allocator *use_pool(const da_pool *pool) {
    static CpuAllocator *const allocator = new CpuAllocator;
    const Entry *earlier = latest;
    if (!earlier) former_deleter = c10::GetCPUAllocator()->raw_deleter();
    if (!earlier || earlier->pool != pool) latest = new Entry{pool, Addresses(pool), earlier};
    c10::SetCPUAllocator(allocator, 1);
    return c10::GetCPUAllocator() == allocator ? allocator : nullptr;
}
