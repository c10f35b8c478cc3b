// One GPU's pool, with PyTorch's view of it.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>

#include "ledger.h"
#include "other_gpus.h"
#include "private_pools.h"

struct Gpu {
    const DeviceIndex index;
    const da_pool *const pool;
    const Addresses addresses;
    Ledger ledger;
    PrivatePools private_pools;
    OtherGpus other_gpus;
    // After `stop_using`, PyTorch's own allocator serves all but graphs and MemPool.
    std::atomic<bool> is_stopped = false;

    Gpu(DeviceIndex index, const da_pool *pool)
        : index(index), pool(pool), addresses(pool), ledger(index) {
        check(DA(da_pool_watch)(pool, Ledger::watch, &ledger));
        check(DA(da_pool_use_pytorch_rules)(pool));
    }

    // The pool for the calling thread's next tensor, unless that is routed to a private pool.
    const da_pool *choose_pool() const { return current_route(pool).pool; }

    // Null if `from` refuses it for lack of memory. `address` is null, or where it has to be.
    void *allocate(const da_pool *from, Block block, void *address = nullptr) {
        const da_block_options options{.struct_size = sizeof options,
                                       .alignment = ALIGNMENT,
                                       .stream = block.stream,
                                       .label = current_route(pool).label,
                                       .address = address};
        const da_status status = DA(da_pool_alloc_with)(from, block.requested, &options, &address);
        // During a capture, the pool cannot wait for the GPU in order to make room.
        if (is_refusal(status) || status == DA_CAPTURING) return nullptr;
        check(status);
        ledger.add(address, std::move(block));
        if (const auto *sanitizer = c10::impl::GPUTrace::get_trace()) {
            (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, uintptr_t(address));
        }
        return address;
    }

    void free(void *address) {
        TORCH_CHECK(ledger.remove(address), "invalid device pointer: ", address);
        if (const auto *sanitizer = c10::impl::GPUTrace::get_trace()) {
            (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, uintptr_t(address));
        }
        give_back(address);
    }

    // For a block that the ledger has as freed.
    void give_back(void *address) {
        if (!other_gpus.finish(address, PrivatePools::captures)) return;
        check(DA(da_pool_free)(pool, address));
        if (is_stopped) DA(da_pool_trim)(pool, 0);
    }

    // After a pool of its family has fallen asleep or woken.
    void settle() {
        const std::lock_guard lock(settling);
        ledger.settle(Pages::sleeping(pool));
        guarded.settle(pool);
    }

    static bool is_asleep(const da_pool *pool) {
        int answer;
        check(DA(da_pool_is_asleep)(pool, &answer));
        return answer;
    }

    // A private pool that sleeps with one child may be wanted in another, as torch.compile's is.
    void wake_if_asleep(const da_pool *child) {
        if (!child || !is_asleep(child)) return;
        TORCH_CHECK(!is_asleep(choose_pool()), "the device_arena pool is asleep; call wake() first");
        const da_status status = DA(da_pool_wake)(child, 0);
        if (is_refusal(status)) refuse("CUDA", DA(da_last_error)());
        check(status);
        settle();
    }

    // An ExternalStream is its owner's to destroy.
    void note_external(cudaStream_t stream) {
        check(DA(da_pool_add_transient_stream)(pool, stream));
    }

    void record_stream(void *address, c10::cuda::CUDAStream stream, bool is_external) {
        const auto block = ledger.find(address);
        TORCH_CHECK(block, "invalid device pointer: ", address);
        if (stream.device_index() != index) {
            const auto own = c10::cuda::getStreamFromExternal(block->stream, index);
            return other_gpus.record(address, own, stream);
        }
        if (stream.stream() == block->stream) return;
        if (is_external) note_external(stream);
        check(DA(da_pool_record_stream)(pool, address, stream.stream()));
        ledger.mark_recorded(address);
    }

    Blocks live_blocks(MempoolId_t id) {
        return ledger.list([&](const Block &it) { return it.pool == id && !it.freed; });
    }

    // The free and the total memory of the GPU.
    std::pair<size_t, size_t> memory() const {
        const c10::cuda::CUDAGuard guard(index);
        size_t free, total;
        C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
        return {free, total};
    }

    // What the limit leaves to grow by.
    size_t room() const {
        const size_t most = is_stopped ? SIZE_MAX : limit();
        return most - std::min(most, stats_of(pool).held_bytes);
    }

    static da_pool_stats stats_of(const da_pool *pool) {
        da_pool_stats stats{.struct_size = sizeof stats};
        check(DA(da_pool_get_stats)(pool, &stats));
        return stats;
    }

    size_t limit() const {
        size_t bytes;
        check(DA(da_pool_get_limit)(pool, &bytes));
        return bytes ? bytes : SIZE_MAX;
    }

    // No page can be returned during a capture, and PyTorch's own allocator then returns none.
    void trim(size_t keep = 0) {
        const da_status status = DA(da_pool_trim)(pool, keep);
        if (status != DA_CAPTURING) check(status);
        const std::lock_guard lock(limiting);
        if (share && share->limit == limit() && share->limit > share->wanted) apply_share();
    }

    // Takes a user from a private pool. Gives whether that is one of ours.
    bool release_private_pool(MempoolId_t id) {
        const PrivatePool released = private_pools.release(id);
        if (released.child && released.users == 0) {
            const da_pool_stats stats = stats_of(released.child.get());
            const std::lock_guard lock(limiting);
            last_released = {id, stats.held_bytes - std::min(stats.held_bytes, stats.live_bytes)};
            if (released.has_graphs) has_dropped_graphs = true;
        }
        return released.child != nullptr;
    }

    // Returns as much as a MemPool that has just been dropped had free, and leaves the rest warm.
    void trim_released(MempoolId_t id) {
        std::unique_lock lock(limiting);
        const size_t bytes = last_released.first == id ? std::exchange(last_released.second, 0) : 0;
        lock.unlock();
        const size_t held = stats_of(pool).held_bytes;
        if (bytes > 0) trim(held - std::min(held, bytes));
    }

    // The tensors that a dropped graph has kept are freed by the next trim. False if there can be none.
    bool free_what_graphs_kept() {
        if (PrivatePools::captures > 0 || !has_dropped_graphs.exchange(false)) return false;
        trim(stats_of(pool).held_bytes);
        return true;
    }

    // The fraction bounds the pool beside the limit that it has of its own.
    void set_fraction(double fraction) {
        TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction: ", fraction);
        const std::lock_guard lock(limiting);
        const size_t own = share && share->limit == limit() ? share->own : limit();
        const size_t bytes = fraction < 1 ? size_t(fraction * memory().second) : SIZE_MAX;
        share = Share{fraction, own, std::clamp<size_t>(bytes, 1, own)};
        apply_share();
    }

    double fraction() {
        const std::lock_guard lock(limiting);
        if (share && share->limit == limit() && share->wanted < share->own) return share->fraction;
        return std::min(1.0, double(limit()) / memory().second);
    }

  private:
    struct Share {
        double fraction;
        // The pool's own limit, the one that the fraction asks for, and the one that was set.
        size_t own, wanted, limit;
    };

    // PyTorch lets a fraction be less than what is in use. The pool then grows no further.
    void apply_share() {
        if (DA(da_pool_set_limit)(pool, share->wanted == SIZE_MAX ? 0 : share->wanted) != DA_OK) {
            DA(da_pool_trim)(pool, 0);
            check(DA(da_pool_set_limit)(pool, std::max(share->wanted, stats_of(pool).held_bytes)));
        }
        share->limit = limit();
    }

    std::mutex limiting, settling;
    std::optional<Share> share;
    std::pair<MempoolId_t, size_t> last_released;
    std::atomic<bool> has_dropped_graphs = false;
};
