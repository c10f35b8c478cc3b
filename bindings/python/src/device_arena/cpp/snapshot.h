// A GPU's memory as PyTorch's segments. Each is a run of held pages, cut up into blocks.
#pragma once

#include "gpu.h"

using Segments = std::vector<torch_cuda::SegmentInfo>;

namespace snapshot {

// The end of each run of pages and its private pool, by its start.
using Runs = std::map<uintptr_t, std::pair<uintptr_t, MempoolId_t>>;

// Adds those of the pool's pages that `runs` lacks.
inline void add_pages(Runs &runs, const da_pool *pool, MempoolId_t id) {
    std::vector<std::pair<uintptr_t, size_t>> held;
    const auto visit = [](void *list, void *start, size_t size) {
        static_cast<decltype(held) *>(list)->emplace_back(uintptr_t(start), size);
    };
    check(DA(da_pool_list_pages)(pool, visit, &held));
    for (auto [start, size] : held) {
        for (const uintptr_t end = start + size; start < end;) {
            const auto next = runs.lower_bound(start);
            const uintptr_t until = next == runs.end() ? end : std::min(end, next->first);
            if (start < until) runs[start] = {until, id};
            start = until < end ? next->second.first : end;
        }
    }
}

// Adds a free block, unless the segment is filled up to `end` already.
inline void fill(torch_cuda::SegmentInfo &segment, uintptr_t end) {
    const size_t gap = end - segment.address - segment.total_size;
    if (gap > 0) segment.blocks.push_back({.size = gap});
    segment.total_size += gap;
}

inline void append(torch_cuda::SegmentInfo &segment, const Block &block) {
    segment.blocks.push_back({.size = block.size(),
                              .requested_size = block.requested,
                              .allocated = !block.freed,
                              .active = true,
                              .context_when_allocated = block.stack});
    segment.total_size += block.size(), segment.active_size += block.size();
    segment.requested_size += block.requested;
    segment.allocated_size += block.freed ? 0 : block.size();
}

// Adds the segments of the private pool `only`, or all if that is (0, 0).
inline void add_segments(Segments &segments, Gpu &gpu, MempoolId_t only) {
    Runs runs;
    for (const auto &pool : gpu.private_pools.list()) add_pages(runs, pool.child.get(), pool.id);
    add_pages(runs, gpu.pool, {});
    const Blocks blocks = gpu.ledger.list([](const Block &) { return true; });
    for (const auto &[start, run] : runs) {
        const auto &[end, id] = run;
        if (only != MempoolId_t{} && only != id) continue;
        auto &segment = segments.emplace_back();
        segment.device = gpu.index, segment.address = start, segment.owner_private_pool_id = id;
        segment.is_large = segment.is_expandable = true;
        auto it = blocks.lower_bound(reinterpret_cast<void *>(start));
        for (; it != blocks.end() && uintptr_t(it->first) + it->second.size() <= end; ++it) {
            if (segment.blocks.empty()) segment.stream = it->second.stream;
            fill(segment, uintptr_t(it->first));
            append(segment, it->second);
        }
        fill(segment, end);
    }
}

} // namespace snapshot
