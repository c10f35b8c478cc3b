// The allocations and frees that `torch.cuda.memory._record_memory_history` asks to have kept.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <set>

namespace torch_cuda = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex, c10::MempoolId_t;
using torch_cuda::RecordContext, torch_cuda::TraceEntry;

// The Python and C++ frames of an allocation.
using Stack = std::shared_ptr<c10::GatheredContext>;

class History {
  public:
    // What PyTorch wants the calling thread's entries to carry.
    static inline thread_local std::vector<std::string> compiling;
    static inline thread_local std::string metadata;

    bool is_on() const { return on; }

    void configure(bool enabled, torch_cuda::CreateContextFn gather, size_t most_entries,
                   RecordContext when, bool clear, const std::vector<std::string> &skip) {
        std::set<TraceEntry::Action> actions;
        for (const auto &name : skip) {
            actions.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
        }
        const std::lock_guard lock(mutex);
        most = std::max<size_t>(most_entries, 1), skipped = actions, on = enabled;
        gather_stack = gather, detail = enabled ? when : RecordContext::NEVER;
        if (clear || !enabled) entries.clear(), annotations.clear();
    }

    void track(torch_cuda::AllocatorTraceTracker tracker) {
        const std::lock_guard lock(mutex);
        trackers.push_back(std::move(tracker)), tracked = true;
    }

    // This takes Python's lock, so the caller has no other.
    Stack stack(RecordContext wanted) const {
        const auto gather = detail >= wanted ? gather_stack.load() : nullptr;
        return gather ? gather() : nullptr;
    }

    void add(TraceEntry::Action action, DeviceIndex gpu, const void *address, size_t size,
             void *stream = nullptr, MempoolId_t pool = {}, const Stack &stack = nullptr,
             const std::string *note = nullptr) {
        if (!on && !tracked) return;
        TraceEntry entry(action, gpu, reinterpret_cast<size_t>(address), size, stream, pool,
                         c10::getApproximateTime(),
                         detail >= RecordContext::ALLOC ? stack : nullptr,
                         compiling.empty() ? "N/A" : compiling.back(), note ? *note : metadata);
        const std::lock_guard lock(mutex);
        for (const auto &tracker : trackers) tracker(entry);
        if (on && !skipped.contains(action)) append(entries[gpu], std::move(entry));
    }

    void annotate(const std::vector<std::pair<std::string, std::string>> &pairs) {
        if (!on) return;
        Annotation entry(c10::cuda::current_device(), c10::getApproximateTime());
        for (const auto &[name, value] : pairs) entry.recordUserMetadata(name, value);
        const std::lock_guard lock(mutex);
        append(annotations, std::move(entry));
    }

    // `snapshot` has a trace for each GPU.
    void copy_to(torch_cuda::SnapshotInfo &snapshot) {
        const auto to_nanoseconds = clock.makeConverter();
        const auto copy = [&](const auto &from, auto &to) {
            to.assign(from.begin(), from.end());
            for (auto &entry : to) entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
        };
        const std::lock_guard lock(mutex);
        for (const auto &[gpu, trace] : entries) copy(trace, snapshot.device_traces.at(gpu));
        copy(annotations, snapshot.external_annotations);
    }

  private:
    using Annotation = c10::CachingDeviceAllocator::AnnotationEntry;

    template <class Entry> void append(std::deque<Entry> &list, Entry entry) {
        list.push_back(std::move(entry));
        while (list.size() > most) list.pop_front();
    }

    std::atomic<bool> on, tracked;
    std::atomic<RecordContext> detail = RecordContext::NEVER;
    std::atomic<torch_cuda::CreateContextFn> gather_stack;
    c10::ApproximateClockToUnixTimeConverter clock;

    std::mutex mutex;
    size_t most = 1;
    std::set<TraceEntry::Action> skipped;
    std::vector<torch_cuda::AllocatorTraceTracker> trackers;
    std::map<DeviceIndex, std::deque<TraceEntry>> entries;
    std::deque<Annotation> annotations;
};

inline History &history = *new History;
