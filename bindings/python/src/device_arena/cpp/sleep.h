// Storages whose memory sleeps. PyTorch throws if it is asked for their addresses.
#pragma once

#include <c10/core/StorageImpl.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "library.h"

// Runs of pages, as da_pool_list_awake_pages or da_pool_list_sleeping_pages gives them.
class Pages {
  public:
    Pages(decltype(&da_pool_list_pages) list, const da_pool *pool) {
        const auto visit = [](void *runs, void *start, size_t size) {
            const auto first = reinterpret_cast<uintptr_t>(start);
            static_cast<std::vector<Run> *>(runs)->push_back({first, first + size});
        };
        list(pool, visit, &runs);
    }

    static Pages sleeping(const da_pool *pool) { return {DA(da_pool_list_sleeping_pages), pool}; }

    bool overlap(const void *start, size_t size) const {
        const auto first = reinterpret_cast<uintptr_t>(start);
        const auto next = std::ranges::upper_bound(runs, first, {}, &Run::end);
        return size > 0 && next != runs.end() && next->start < first + size;
    }

  private:
    struct Run {
        uintptr_t start, end;
    };

    std::vector<Run> runs;
};

// It takes no strong reference: a sleeping tensor can be freed, and a count may need the GIL.
class Guarded {
  public:
    // The caller keeps the storages alive. With a pin, they stay guarded while they are still awake.
    void add(const Pages &pages, c10::StorageImpl *const *storages, size_t count, const void *pin) {
        const std::lock_guard lock(mutex);
        for (size_t at = 0; at < count; at++) {
            c10::StorageImpl *storage = storages[at];
            const void *start = storage->_mutable_data_ptr_no_checks().get();
            // One that throws already may be torch.compile's, and is to go on throwing.
            if (!start || storage->throw_on_immutable_data_ptr_) continue;
            const size_t size = storage->sym_nbytes().maybe_as_int().value_or(0);
            if (!pages.overlap(start, size)) continue;
            storage->release_data_and_set_meta_custom_data_ptr_error_msg_(ASLEEP);
            const auto weak = Weak::reclaim(c10::raw::intrusive_ptr::make_weak(storage));
            entries.push_back({weak, start, size, pin});
        }
    }

    void unpin(const void *pin) {
        const std::lock_guard lock(mutex);
        for (Entry &it : entries) {
            if (it.pin == pin) it.pin = nullptr;
        }
    }

    // Lets go of those in the pool's family that are awake and have no pin.
    void settle(const da_pool *pool) {
        const Addresses family(pool);
        std::vector<Entry> before;
        const std::lock_guard lock(mutex);
        // A list from before the lock could lack a pool that has since slept and been unpinned.
        const Pages asleep = Pages::sleeping(pool);
        before.swap(entries);
        for (const Entry &it : before) {
            if (it.storage.expired()) continue;
            if (it.pin || !family.contain(it.start) || asleep.overlap(it.start, it.size)) {
                entries.push_back(it);
            } else {
                release(*it.storage._unsafe_get_target());
            }
        }
    }

  private:
    using Weak = c10::weak_intrusive_ptr<c10::StorageImpl>;

    struct Entry {
        Weak storage;
        const void *start;
        size_t size;
        const void *pin;
    };

    static constexpr const char *ASLEEP =
        "the tensor is asleep: its device_arena pool has given its memory back; call wake() on "
        "that pool first";

    // PyTorch 2.11 has no method for this.
    static void release(c10::StorageImpl &storage) {
        auto &message = storage.get_extra_meta().custom_data_ptr_error_msg_;
        if (message != ASLEEP) return;
        storage.throw_on_immutable_data_ptr_ = false;
        storage.refresh_has_data_ptr_check();
        message.reset();
    }

    std::mutex mutex;
    std::vector<Entry> entries;
};

inline Guarded &guarded = *new Guarded;

// For those of the storages that would sleep with the pool, at least until `unpin`.
EXPORT void guard_held(const da_pool *pool, c10::StorageImpl *const *storages, size_t count,
                       const void *pin) {
    guarded.add({DA(da_pool_list_awake_pages), pool}, storages, count, pin);
}

// For those that are on its family's sleeping pages.
EXPORT void guard_sleeping(const da_pool *pool, c10::StorageImpl *const *storages, size_t count) {
    guarded.add(Pages::sleeping(pool), storages, count, nullptr);
}

EXPORT void unpin(const void *pin) { guarded.unpin(pin); }

// False for a view of another's memory, such as an array's or a KV cache's, whose context is that.
EXPORT bool owns_its_memory(c10::StorageImpl *storage) {
    const c10::DataPtr &memory = storage->_mutable_data_ptr_no_checks();
    return memory.get() == memory.get_context();
}
