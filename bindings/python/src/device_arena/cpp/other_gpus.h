// Tensors that `record_stream` has been given another GPU's stream for. A pool knows only the
// streams of its own GPU, so at the free the tensor's own stream is made to wait for those.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include "history.h"

class OtherGpus {
  public:
    void record(void *address, c10::cuda::CUDAStream own, c10::cuda::CUDAStream other) {
        const std::lock_guard lock(mutex);
        uses.try_emplace(address, Use{own}).first->second.others.insert(other);
        has_any = true;
    }

    // False if the block cannot be freed yet, because no event can be recorded during a capture.
    bool finish(void *address, const std::atomic<int> &captures) {
        if (!has_any) return true;
        const std::lock_guard lock(mutex);
        const auto found = uses.find(address);
        if (found == uses.end()) return true;
        if (captures > 0) {
            postponed.push_back(address);
            return false;
        }
        for (const auto &other : found->second.others) follow(found->second.own, other);
        uses.erase(found);
        has_any = !uses.empty();
        return true;
    }

    // Returns once no `finish` is recording events that has not seen the latest count of captures.
    static void wait_for_finishing() { const std::lock_guard lock(mutex); }

    // The blocks that `finish` has refused.
    std::vector<void *> take_postponed() {
        const std::lock_guard lock(mutex);
        return std::exchange(postponed, {});
    }

  private:
    struct Use {
        c10::cuda::CUDAStream own;
        std::unordered_set<c10::cuda::CUDAStream> others;
    };

    static void follow(c10::cuda::CUDAStream stream, c10::cuda::CUDAStream earlier) {
        c10::cuda::CUDAGuard guard(earlier.device_index());
        cudaEvent_t event;
        C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
        const std::shared_ptr<CUevent_st> owner(event, cudaEventDestroy);
        C10_CUDA_CHECK(cudaEventRecord(event, earlier));
        guard.set_index(stream.device_index());
        C10_CUDA_CHECK(cudaStreamWaitEvent(stream, event, 0));
    }

    std::atomic<bool> has_any = false;
    static inline std::mutex mutex;
    std::map<void *, Use> uses;
    std::vector<void *> postponed;
};
