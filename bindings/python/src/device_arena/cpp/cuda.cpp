// Pools as PyTorch's CUDA allocator. torch.py calls the exported functions.
//
//   cuda.cpp            PyTorch's interface, with a Gpu for each GPU in use
//     snapshot.h        pages and blocks, as segments
//     gpu.h             the pool: allocating, freeing and the limit
//       private_pools.h   a child pool for each graph or MemPool, and which requests go there
//       other_gpus.h      tensors that the streams of other GPUs use
//       ledger.h          the tensors and their statistics
//         history.h       their history
//         sleep.h         the storages that sleep
//
// PyTorch's own allocator stays behind this one for memory that cannot be a pool's: a MemPool's
// with an allocator of the user's, another process's, and whatever is made after `stop_using`.
//
// Methods without `override` are those that only later versions of PyTorch have.
#include "snapshot.h"

namespace {

using c10::DataPtr;
using torch_cuda::CUDAAllocator;

CUDAAllocator *former;

// The other back end, cudaMallocAsync, has no snapshots, history or private pools to pass on.
bool is_former_native() {
    static const bool is_native = former->name() == "native";
    return is_native;
}

std::array<std::atomic<Gpu *>, C10_COMPILE_TIME_MAX_GPUS> gpus;
std::mutex opening;

Gpu *find_gpu(DeviceIndex index) { return gpus.at(index); }

Gpu *gpu_around(const void *block) {
    for (Gpu *gpu : gpus) {
        if (gpu && gpu->addresses.contain(block)) return gpu;
    }
    return nullptr;
}

template <class Work> void each_gpu(Work work) {
    for (Gpu *gpu : gpus) {
        if (gpu) work(*gpu);
    }
}

// A GPU that has not been given a pool gets one without a limit.
Gpu &open_gpu(DeviceIndex index) {
    if (Gpu *gpu = find_gpu(index)) return *gpu;
    const std::lock_guard lock(opening);
    if (!find_gpu(index)) {
        const da_device_options options{.struct_size = sizeof options, .alignment = ALIGNMENT};
        da_device *device;
        check(DA(da_device_open)(c10::str("cuda:", int(index)).c_str(), &options, &device));
        const std::shared_ptr<da_device> handle(device, DA(da_device_destroy));
        da_pool *pool;
        check(DA(da_pool_create)(device, 0, &pool));
        gpus[index] = new Gpu(index, pool);
    }
    return *find_gpu(index);
}

thread_local bool ignores_frees;

void free_block(void *block) {
    if (!block || ignores_frees) return;
    Gpu *gpu = gpu_around(block);
    gpu ? gpu->free(block) : former->raw_delete(block);
}

DataPtr own(void *block, DeviceIndex gpu) { return {block, block, free_block, {c10::kCUDA, gpu}}; }

// PyTorch numbers the streams that it makes, and never destroys them. Others go by their address.
bool is_external(c10::cuda::CUDAStream stream) {
    return stream.id() != 0 && stream.id() == reinterpret_cast<c10::StreamId>(stream.stream());
}

struct Checkpoint final : torch_cuda::AllocatorState {
    MempoolId_t pool;
    Blocks blocks;
};

class Allocator final : public CUDAAllocator {
  public:
    std::string name() override { return "device_arena"; }
    void init(int count) override { former->init(count), gpu_count = count; }
    bool initialized() override { return gpu_count > 0; }
    // A pool caches either way.
    void enable(bool value) override { is_enabled = value; }
    bool isEnabled() const override { return is_enabled; }

    // Blocks.

    DataPtr allocate(size_t size) override {
        const auto stream = c10::cuda::getCurrentCUDAStream();
        const DeviceIndex gpu = stream.device_index();
        return own(serve(gpu, size, stream, is_external(stream)), gpu);
    }

    DataPtr allocateWithAddress(size_t size, void *address) {
        const auto stream = c10::cuda::getCurrentCUDAStream();
        const DeviceIndex gpu = stream.device_index();
        return own(serve(gpu, size, stream, is_external(stream), address), gpu);
    }

    void *raw_alloc(size_t size) override { return allocate(size).release_context(); }

    void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        const auto current = c10::cuda::getCurrentCUDAStream();
        const bool external = stream == current.stream() ? is_external(current) : stream != nullptr;
        return serve(current.device_index(), size, stream, external);
    }

    void raw_delete(void *block) override { free_block(block); }
    c10::DeleterFnPtr raw_deleter() const override { return free_block; }

    void copy_data(void *target, const void *source, size_t size) const override {
        C10_CUDA_CHECK(cudaMemcpy(target, source, size, cudaMemcpyDeviceToDevice));
    }

    // PyTorch also reports tensors over memory that is not the allocator's, as from_blob makes.
    void recordStream(const DataPtr &data, c10::cuda::CUDAStream stream) override {
        if (!data || data.get_deleter() != free_block) return;
        if (Gpu *gpu = gpu_around(data.get())) {
            return gpu->record_stream(data.get(), stream, is_external(stream));
        }
        DataPtr lent(data.get(), nullptr, former->raw_deleter(), data.device());
        former->recordStream(lent, stream);
    }

    // The limit.

    void emptyCache(MempoolId_t id) override {
        const bool is_all = id == MempoolId_t{};
        if (is_all || is_former_native()) former->emptyCache(id);
        each_gpu([&](Gpu &gpu) { is_all ? gpu.trim() : gpu.trim_released(id); });
    }

    std::pair<size_t, size_t> getMemoryInfo(DeviceIndex gpu) {
        const auto [free, total] = open_gpu(gpu).memory();
        return {std::min(free, open_gpu(gpu).room()), total};
    }

    void setMemoryFraction(double fraction, DeviceIndex gpu) override {
        open_gpu(gpu).set_fraction(fraction);
    }

    double getMemoryFraction(DeviceIndex gpu) override {
        return find_gpu(gpu) ? find_gpu(gpu)->fraction() : 1.0;
    }

    // cuDNN's benchmark asks how large a workspace it may try.
    void cacheInfo(DeviceIndex index, size_t *largest) override {
        Gpu &gpu = open_gpu(index);
        const da_pool_stats stats = Gpu::stats_of(gpu.pool);
        size_t available;
        check(DA(da_pool_available)(gpu.choose_pool(), &available));
        *largest = std::min(available, gpu.memory().first + stats.held_bytes - stats.live_bytes);
    }

    void attachOutOfMemoryObserver(torch_cuda::OutOfMemoryObserver observer) override {
        const std::lock_guard lock(opening);
        observers.push_back(std::move(observer));
    }

    // Those observers hear of a setting of PyTorch's own allocator.
    void attachOomRejectionObserver(torch_cuda::OutOfMemoryObserver) {}

    // Graphs and MemPool.

    void createOrIncrefPool(DeviceIndex index, MempoolId_t id,
                            std::shared_ptr<CUDAAllocator> allocator) override {
        Gpu &gpu = open_gpu(index);
        const auto pool = gpu.private_pools.retain(id, allocator ? nullptr : gpu.pool);
        if (!pool.child) former->createOrIncrefPool(index, id, allocator);
    }

    void beginAllocateToPool(DeviceIndex index, MempoolId_t id,
                             PrivatePools::Filter filter) override {
        Gpu &gpu = open_gpu(index);
        if (const auto known = gpu.private_pools.find(id)) gpu.wake_if_asleep(known->child.get());
        const PrivatePool pool = gpu.private_pools.retain(id, gpu.pool);
        gpu.private_pools.begin_routing(pool, filter, current_route(gpu.pool).path);
        if (!pool.child) return former->beginAllocateToPool(index, id, filter);
        mark_routing(*former, index, true);
    }

    void endAllocateToPool(DeviceIndex gpu, MempoolId_t id) override {
        if (open_gpu(gpu).private_pools.end_routing(id).child) {
            mark_routing(*former, gpu, false);
        } else {
            former->endAllocateToPool(gpu, id);
        }
        each_gpu([](Gpu &it) {
            for (void *block : it.other_gpus.take_postponed()) it.give_back(block);
        });
    }

    void markCaptureBegin(DeviceIndex gpu) { mark_capture(*former, gpu, true); }
    void markCaptureEnd(DeviceIndex gpu) { mark_capture(*former, gpu, false); }

    void releasePool(DeviceIndex gpu, MempoolId_t id) override {
        if (!open_gpu(gpu).release_private_pool(id)) former->releasePool(gpu, id);
    }

    int getPoolUseCount(DeviceIndex gpu, MempoolId_t id) override {
        const auto pool = open_gpu(gpu).private_pools.find(id);
        return pool ? pool->users : 0;
    }

    void setUseOnOOM(DeviceIndex gpu, MempoolId_t id, bool use) override {
        open_gpu(gpu).private_pools.set_use_on_oom(id, use);
    }

    // That guards against fragmented segments, and a pool has none.
    void setNoSplit(DeviceIndex, MempoolId_t) override {}

    // torch.compile records a graph after others have been replayed, and first puts their shared
    // pool back as it was when the last of them had been recorded.

    std::shared_ptr<torch_cuda::AllocatorState> getCheckpointState(DeviceIndex gpu,
                                                                   MempoolId_t id) override {
        child_of(gpu, id);
        const auto checkpoint = std::make_shared<Checkpoint>();
        checkpoint->pool = id, checkpoint->blocks = open_gpu(gpu).live_blocks(id);
        return checkpoint;
    }

    torch_cuda::CheckpointDelta
    setCheckpointPoolState(DeviceIndex index,
                           std::shared_ptr<torch_cuda::AllocatorState> state) override {
        const auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
        TORCH_CHECK(checkpoint, "the checkpoint is another allocator's");
        const auto child = child_of(index, checkpoint->pool);
        Gpu &gpu = open_gpu(index);
        torch_cuda::CheckpointDelta delta;
        for (const auto &[address, block] : gpu.live_blocks(checkpoint->pool)) {
            gpu.free(address), delta.ptrs_freed.push_back(address);
        }
        for (auto [address, block] : checkpoint->blocks) {
            block.recorded = false;
            TORCH_CHECK(gpu.allocate(child.get(), block, address), DA(da_last_error)());
            delta.dataptrs_allocd.push_back(own(address, index));
        }
        return delta;
    }

    bool checkPoolLiveAllocations(DeviceIndex gpu, MempoolId_t id,
                                  const std::unordered_set<void *> &expected) override {
        const Blocks live = open_gpu(gpu).live_blocks(id);
        const auto is_live = [&](void *address) { return live.contains(address); };
        return live.size() == expected.size() && std::ranges::all_of(expected, is_live);
    }

    // Other GPUs and other processes.

    void enablePeerAccess(DeviceIndex gpu, DeviceIndex owner) override {
        former->enablePeerAccess(gpu, owner);
        check(DA(da_pool_allow_peer)(open_gpu(owner).pool, gpu));
    }

    cudaError_t memcpyAsync(void *target, int to, const void *source, int from, size_t size,
                            cudaStream_t stream, bool peers) override {
        if (peers || to == from) {
            return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
        }
        return cudaMemcpyPeerAsync(target, to, source, from, size, stream);
    }

    torch_cuda::ShareableHandle shareIpcHandle(void *block) override {
        return former->shareIpcHandle(unshared(block));
    }

    void *getBaseAllocation(void *block, size_t *size) override {
        return former->getBaseAllocation(unshared(block), size);
    }

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        return former->getIpcDevPtr(std::move(handle));
    }

    // Statistics.

    torch_cuda::DeviceStats getDeviceStats(DeviceIndex index) override {
        Gpu *gpu = find_gpu(index);
        if (!gpu || gpu->is_stopped) return former->getDeviceStats(index);
        auto stats = gpu->ledger.with_stats([](const auto &stats) { return stats; });
        add_private_pools(stats, *gpu);
        return stats;
    }

    void resetPeakStats(DeviceIndex index) override {
        if (is_former_native()) former->resetPeakStats(index);
        reset(index, [](auto &stats) { Ledger::reset(stats, &Stat::reset_peak); });
    }

    void resetAccumulatedStats(DeviceIndex index) override {
        if (is_former_native()) former->resetAccumulatedStats(index);
        reset(index, [](auto &stats) {
            Ledger::reset(stats, &Stat::reset_accumulated);
            stats.num_ooms = stats.num_device_alloc = stats.num_device_free = 0;
        });
    }

    std::vector<torch_cuda::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override {
        return {};
    }

    // Snapshots and history.

    torch_cuda::SnapshotInfo snapshot(MempoolId_t id, bool with_history) override {
        auto snapshot = is_former_native() ? former->snapshot(id, false) : torch_cuda::SnapshotInfo{};
        snapshot.device_traces.resize(gpu_count);
        if (with_history) history.copy_to(snapshot);
        each_gpu([&](Gpu &gpu) {
            snapshot::add_segments(snapshot.segments, gpu, id);
            const auto active = [](const auto &stats) { return stats.active_bytes[0].current; };
            history.add(TraceEntry::SNAPSHOT, gpu.index, nullptr, gpu.ledger.with_stats(active));
        });
        return snapshot;
    }

    void recordHistory(bool enabled, torch_cuda::CreateContextFn gather, size_t most,
                       RecordContext when, bool clear,
                       const std::vector<std::string> &skip) override {
        history.configure(enabled, gather, most, when, clear, skip);
    }

    void attachAllocatorTraceTracker(torch_cuda::AllocatorTraceTracker tracker) override {
        if (is_former_native()) former->attachAllocatorTraceTracker(tracker);
        history.track(tracker);
    }

    void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &it) override {
        history.annotate(it);
    }

    void annotateMemory(const void *address, const std::string &note) {
        Gpu *gpu = gpu_around(address);
        const auto block = gpu ? gpu->ledger.find(address) : std::nullopt;
        TORCH_CHECK(block, "no live allocation starts at ", address);
        history.add(c10::CachingDeviceAllocator::parseTraceEntryAction("annotate"), gpu->index,
                    address, block->requested, block->stream, block->pool,
                    history.stack(RecordContext::ALLOC), &note);
    }

    Stack getContextForPointer(const void *address) {
        Gpu *gpu = gpu_around(address);
        const auto block = gpu ? gpu->ledger.find(address) : std::nullopt;
        return block ? block->stack : nullptr;
    }

    bool isHistoryEnabled() override { return history.is_on(); }
    bool supportsUserMetadata() { return true; }
    void setUserMetadata(const std::string &text) override { History::metadata = text; }
    std::string getUserMetadata() override { return History::metadata; }
    void pushCompileContext(std::string &text) override { History::compiling.push_back(text); }

    void popCompileContext() override {
        if (!History::compiling.empty()) History::compiling.pop_back();
    }

  private:
    using Stat = c10::CachingAllocator::Stat;

    void *serve(DeviceIndex index, size_t size, cudaStream_t stream, bool external,
                void *address = nullptr) {
        if (size == 0) return nullptr;
        Gpu &gpu = open_gpu(index);
        const auto routed = gpu.private_pools.route(stream);
        if (routed ? !routed->child : gpu.is_stopped.load()) return pass_on(gpu, size, stream);
        // `use_mem_pool` within a capture gives a graph memory of that MemPool.
        if (routed && !routed->has_graphs && PrivatePools::captures > 0 && is_captured(stream)) {
            gpu.private_pools.announce(*routed);
        }
        if (external) gpu.note_external(stream);
        const Block block{size, stream, routed ? routed->id : MempoolId_t{},
                          history.stack(RecordContext::STATE)};
        const da_pool *from = routed ? routed->child.get() : gpu.choose_pool();
        if (void *made = gpu.allocate(from, block, address)) return made;
        void *made = gpu.free_what_graphs_kept() ? gpu.allocate(from, block, address) : nullptr;
        return made ? made : fall_back(gpu, block);
    }

    // Has PyTorch's own allocator serve a request, if need be with the pool's free pages.
    static void *pass_on(Gpu &gpu, size_t size, cudaStream_t stream) {
        try {
            return former->raw_alloc_with_stream(size, stream);
        } catch (const c10::OutOfMemoryError &) {
            gpu.trim();
            return former->raw_alloc_with_stream(size, stream);
        }
    }

    static bool is_captured(cudaStream_t stream) {
        cudaStreamCaptureStatus status;
        C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
        return status != cudaStreamCaptureStatusNone;
    }

    template <class Former> static void mark_capture(Former &it, DeviceIndex gpu, bool begins) {
        if constexpr (requires { it.markCaptureBegin(gpu); }) {
            begins ? it.markCaptureBegin(gpu) : it.markCaptureEnd(gpu);
        }
    }

    // Without those marks, PyTorch's own allocator takes any routing for a capture, and records and
    // queries no events during it. So it gets one that accepts no stream, to a pool that stays empty.
    template <class Former> void mark_routing(Former &it, DeviceIndex gpu, bool begins) {
        if constexpr (!requires { it.markCaptureBegin(gpu); }) {
            if (!is_former_native()) return;
            const MempoolId_t nowhere{0, std::numeric_limits<c10::CaptureId_t>::max()};
            const std::lock_guard lock(marking);
            if (begins && routings[gpu]++ == 0) {
                it.beginAllocateToPool(gpu, nowhere, [](cudaStream_t) { return false; });
            } else if (!begins && --routings[gpu] == 0) {
                it.endAllocateToPool(gpu, nowhere);
            }
        }
    }

    // Serves a request that was refused from a MemPool that allows it, or throws.
    void *fall_back(Gpu &gpu, Block block) {
        const std::string cause = DA(da_last_error)();
        for (const auto &pool : gpu.private_pools.list()) {
            if (!pool.use_on_oom || block.pool != MempoolId_t{}) continue;
            if (Gpu::is_asleep(pool.child.get())) continue;
            Block moved = block;
            moved.pool = pool.id;
            if (void *made = gpu.allocate(pool.child.get(), moved)) return made;
        }
        const auto [free, total] = gpu.memory();
        const auto stats = gpu.ledger.with_stats([](auto &it) { return it.num_ooms++, it; });
        history.add(TraceEntry::OOM, gpu.index, reinterpret_cast<void *>(free), block.requested,
                    block.stream, block.pool, block.stack);
        c10::reportOutOfMemoryToProfiler(block.requested, stats.allocated_bytes[0].current,
                                         stats.reserved_bytes[0].current, {c10::kCUDA, gpu.index});
        const auto listeners = (std::lock_guard(opening), decltype(observers)(observers));
        for (const auto &observer : listeners) {
            observer(gpu.index, block.requested, std::min(total, gpu.limit()), free);
        }
        refuse("CUDA", cause);
    }

    static std::shared_ptr<da_pool> child_of(DeviceIndex gpu, MempoolId_t id) {
        const auto pool = open_gpu(gpu).private_pools.find(id);
        TORCH_CHECK(pool && pool->child, "there is no such private pool to take a checkpoint of");
        return pool->child;
    }

    static void *unshared(void *block) {
        TORCH_CHECK(!gpu_around(block),
                    "a tensor in a device_arena pool cannot be shared with another process; "
                    "send a copy on the CPU instead");
        return block;
    }

    template <class Work> static void reset(DeviceIndex index, Work work) {
        if (Gpu *gpu = find_gpu(index)) gpu->ledger.with_stats(work);
    }

    template <class Stats> static void add_private_pools(Stats &stats, Gpu &gpu) {
        if constexpr (requires { stats.reserved_bytes_by_private_pools; }) {
            for (const auto &pool : gpu.private_pools.list()) {
                const size_t held = Gpu::stats_of(pool.child.get()).held_bytes;
                auto &[all, small, large] = stats.reserved_bytes_by_private_pools[pool.id];
                all.increase(held), large.increase(held);
            }
        }
    }

    std::mutex marking;
    std::array<int, C10_COMPILE_TIME_MAX_GPUS> routings{};
    std::atomic<int> gpu_count;
    std::atomic<bool> is_enabled = true;
    std::vector<torch_cuda::OutOfMemoryObserver> observers;
};

} // namespace

// False if that GPU has a pool already. The first call comes before PyTorch has used CUDA.
EXPORT bool use_pool(const da_pool *pool, int index) {
    const std::lock_guard lock(opening);
    if (Gpu *gpu = find_gpu(index)) {
        if (gpu->pool == pool) gpu->is_stopped = false;
        return gpu->pool == pool;
    }
    gpus[index] = new Gpu(index, pool);
    if (!former) {
        auto *allocator = new Allocator;
        former = torch_cuda::allocator.exchange(allocator);
        c10::SetAllocator(c10::kCUDA, allocator, 1);
    }
    return true;
}

// What the limit of a GPU's pool leaves to grow by.
EXPORT size_t room_under_limit(int index) {
    return find_gpu(index) ? find_gpu(index)->room() : SIZE_MAX;
}

// This allocator stays in front, since the pool's tensors and graphs may outlive the call.
EXPORT void stop_using(int index) { find_gpu(index)->is_stopped = true; }

// After a pool of this one's family has fallen asleep or woken.
EXPORT void settle(const da_pool *pool) {
    if (Gpu *gpu = gpu_around(Addresses(pool).first())) return gpu->settle();
    guarded.settle(pool);
}

// Lists the private pools that have been used only within the pool that has this path. They last
// until the list is dropped.
EXPORT void list_private_pools(int index, const char *path, std::vector<PrivatePool> **list) {
    *list = new std::vector(find_gpu(index)->private_pools.list());
    std::erase_if(**list, [&](const auto &it) { return !it.home || !it.home->starts_with(path); });
}

// Moves one to a list of its own. Null if none is left.
EXPORT const da_pool *take_private_pool(std::vector<PrivatePool> *list,
                                        std::vector<PrivatePool> **own, const char **home) {
    if (list->empty()) return nullptr;
    *own = new std::vector{list->back()};
    list->pop_back();
    *home = (*own)->front().home->c_str();
    return (*own)->front().child.get();
}

EXPORT void drop_private_pools(std::vector<PrivatePool> *list) { delete list; }

// The graph captures that are under way, on any thread.
EXPORT int count_captures() { return PrivatePools::captures; }

// Sets this thread's cudaStreamCaptureMode, and gives the one before.
EXPORT cudaStreamCaptureMode exchange_capture_mode(cudaStreamCaptureMode mode) {
    C10_CUDA_CHECK_WARN(cudaThreadExchangeStreamCaptureMode(&mode));
    return mode;
}

// What this thread frees meanwhile stays allocated for good.
EXPORT void ignore_frees(bool value) { ignores_frees = value; }
