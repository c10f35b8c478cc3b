// One GPU's tensors, counted and listed as PyTorch's statistics and snapshots have them.
//
// The pool calls `watch` with its own locks taken, so nothing here calls the pool.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <optional>

#include "history.h"
#include "sleep.h"

// PyTorch counts each block as a multiple of this, and the pool aligns them so.
constexpr size_t ALIGNMENT = 512;
// It counts blocks of up to this size apart from the others.
constexpr size_t SMALL = 1 << 20;

struct Block {
    size_t requested;
    cudaStream_t stream;
    MempoolId_t pool;
    Stack stack;
    // After `record_stream`, a block that is freed stays active until its streams have passed it.
    bool recorded = false, freed = false;

    size_t size() const { return (requested + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
};

using Blocks = std::map<void *, Block>;

class Ledger {
  public:
    explicit Ledger(DeviceIndex gpu) : gpu(gpu) { stats.max_split_size = -1; }

    void add(void *address, Block block) {
        const std::lock_guard lock(mutex);
        if (const auto old = blocks.find(address); old != blocks.end()) complete(old, nullptr);
        enter(address, std::move(block));
    }

    // False if there is no such block.
    bool remove(void *address) {
        const Stack stack = history.stack(RecordContext::ALL);
        const std::lock_guard lock(mutex);
        const auto found = blocks.find(address);
        if (found == blocks.end()) return sleeping.erase(address) > 0;
        if (std::exchange(found->second.freed, true)) return false;
        leave(address, found->second, stack);
        if (!found->second.recorded) complete(found, stack);
        return true;
    }

    // A tensor that sleeps has no memory. It counts as freed, and as made again when it wakes.
    void settle(const Pages &asleep) {
        const std::lock_guard lock(mutex);
        Blocks fallen;
        for (const auto &it : blocks) {
            if (asleep.overlap(it.first, it.second.requested)) fallen.insert(it);
        }
        for (const auto &[address, block] : fallen) {
            if (!block.freed) leave(address, block, nullptr), sleeping.emplace(address, block);
            complete(blocks.find(address), nullptr);
        }
        std::erase_if(sleeping, [&](const auto &it) {
            const bool has_woken = !asleep.overlap(it.first, it.second.requested);
            if (has_woken) enter(it.first, it.second);
            return has_woken;
        });
    }

    void mark_recorded(void *address) {
        const std::lock_guard lock(mutex);
        if (const auto it = blocks.find(address); it != blocks.end()) it->second.recorded = true;
    }

    std::optional<Block> find(const void *address) {
        const std::lock_guard lock(mutex);
        const auto found = blocks.find(const_cast<void *>(address));
        if (found != blocks.end() && !found->second.freed) return found->second;
        // Another thread may use a tensor once it has woken, before `settle` is called.
        const auto asleep = sleeping.find(const_cast<void *>(address));
        return asleep == sleeping.end() ? std::nullopt : std::optional(asleep->second);
    }

    template <class Filter> Blocks list(Filter is_wanted) {
        const std::lock_guard lock(mutex);
        Blocks wanted;
        for (const auto &it : blocks) {
            if (is_wanted(it.second)) wanted.insert(it);
        }
        return wanted;
    }

    // Runs `work` on the statistics, and gives what it gives.
    template <class Work> auto with_stats(Work work) {
        const std::lock_guard lock(mutex);
        return work(stats);
    }

    // Calls a method of each statistic that has a peak and sums.
    static void reset(torch_cuda::DeviceStats &it, void (c10::CachingAllocator::Stat::*method)()) {
        for (auto *kinds : {&it.allocation, &it.active, &it.allocated_bytes, &it.active_bytes,
                            &it.requested_bytes, &it.reserved_bytes}) {
            for (auto &stat : *kinds) (stat.*method)();
        }
    }

    static void watch(void *ledger, da_event event, void *address, size_t size) {
        static_cast<Ledger *>(ledger)->hear(event, address, size);
    }

  private:
    using Stat = c10::CachingAllocator::Stat;
    using Stats = c10::CachingAllocator::StatArray;
    using Table = ska::flat_hash_map<void *, Block>;
    // `Stat::increase` or `Stat::decrease`.
    using Change = void (Stat::*)(size_t);

    static void apply(Change change, Stats &stats, bool small, size_t amount) {
        using enum c10::CachingAllocator::StatType;
        (stats[size_t(AGGREGATE)].*change)(amount);
        (stats[size_t(small ? SMALL_POOL : LARGE_POOL)].*change)(amount);
    }

    static void count(Change change, const Block &block, Stats &number, Stats &bytes) {
        apply(change, number, block.requested <= SMALL, 1);
        apply(change, bytes, block.requested <= SMALL, block.size());
    }

    void count_active(Change change, const Block &block) {
        count(change, block, stats.active, stats.active_bytes);
        apply(change, stats.requested_bytes, block.requested <= SMALL, block.requested);
    }

    void note(TraceEntry::Action action, void *address, const Block &block, const Stack &stack) {
        history.add(action, gpu, address, block.requested, block.stream, block.pool,
                    stack ? stack : block.stack);
    }

    void tell_profiler(void *address, int64_t change) {
        c10::reportMemoryUsageToProfiler(address, change, stats.allocated_bytes[0].current,
                                         stats.reserved_bytes[0].current, {c10::kCUDA, gpu});
    }

    void enter(void *address, Block block) {
        count(&Stat::increase, block, stats.allocation, stats.allocated_bytes);
        count_active(&Stat::increase, block);
        note(TraceEntry::ALLOC, address, block, block.stack);
        tell_profiler(address, block.size());
        blocks.emplace(address, std::move(block));
    }

    void leave(void *address, const Block &block, const Stack &stack) {
        count(&Stat::decrease, block, stats.allocation, stats.allocated_bytes);
        note(TraceEntry::FREE_REQUESTED, address, block, stack);
        tell_profiler(address, -static_cast<int64_t>(block.size()));
    }

    void complete(Table::iterator found, const Stack &stack) {
        count_active(&Stat::decrease, found->second);
        note(TraceEntry::FREE_COMPLETED, found->first, found->second, stack);
        blocks.erase(found);
    }

    // Small and large blocks share pages, so all pages count as the large blocks'.
    void hear(da_event event, void *address, size_t size) {
        const std::lock_guard lock(mutex);
        if (event == DA_EVENT_COMMITTED) {
            apply(&Stat::increase, stats.reserved_bytes, false, size), stats.num_device_alloc++;
            history.add(TraceEntry::SEGMENT_MAP, gpu, address, size);
        } else if (event == DA_EVENT_RELEASED) {
            apply(&Stat::decrease, stats.reserved_bytes, false, size), stats.num_device_free++;
            history.add(TraceEntry::SEGMENT_UNMAP, gpu, address, size);
        } else if (const auto found = blocks.find(address); found != blocks.end()) {
            if (found->second.freed) complete(found, nullptr);
        }
    }

    const DeviceIndex gpu;
    std::mutex mutex;
    Table blocks;
    Blocks sleeping;
    torch_cuda::DeviceStats stats;
};
