// A pool as PyTorch's CPU allocator. torch.py calls the exported functions, one thread at a time.
#include <c10/core/CPUAllocator.h>

#include <atomic>

#include "sleep.h"

namespace {

// A pool that PyTorch has been given. Entries are only added, so readers need no lock.
struct Entry {
    const da_pool *pool;
    Addresses addresses;
    const Entry *earlier;
};

std::atomic<const Entry *> latest;

// Null while PyTorch's own allocator serves.
std::atomic<const Entry *> current;
c10::Allocator *former;

// oneDNN frees its buffers through whichever allocator is current, so any block can come here.
// For the same reason this allocator stays in place once it has no pool.
void free_block(void *block) {
    if (!block) return;
    const Entry *owner = latest, *entry = current;
    while (owner && !owner->addresses.contain(block)) owner = owner->earlier;
    if (!owner) {
        if (const auto deleter = former->raw_deleter()) deleter(block);
        return;
    }
    c10::profiledCPUMemoryReporter().Delete(block);
    // This runs in destructors, and so cannot throw.
    if (DA(da_pool_free)(owner->pool, block) != DA_OK) TORCH_WARN(DA(da_last_error)());
    // A pool that has been replaced has no use for free pages.
    if (!entry || !entry->addresses.contain(block)) DA(da_pool_trim)(owner->pool, 0);
}

struct CpuAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        const Entry *entry = current;
        if (!entry) return former->allocate(size);
        void *block = nullptr;
        if (size > 0) {
            const Route route = current_route(entry->pool);
            const da_block_options options{.struct_size = sizeof options, .label = route.label};
            const da_status status = DA(da_pool_alloc_with)(route.pool, size, &options, &block);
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
    if (!former) former = c10::GetCPUAllocator();
    const Entry *known = latest;
    while (known && known->pool != pool) known = known->earlier;
    if (!known) latest = known = new Entry{pool, Addresses(pool), latest};
    current = known;
    c10::SetCPUAllocator(allocator, 1);
    return c10::GetCPUAllocator() == allocator ? allocator : nullptr;
}

EXPORT void stop_using() { current = nullptr; }

// After a pool of this one's family has fallen asleep or woken.
EXPORT void settle(const da_pool *pool) { guarded.settle(pool); }
