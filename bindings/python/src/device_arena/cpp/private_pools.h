// PyTorch's private pools, for graphs and for `MemPool`. Each is a child pool for graphs, which
// keeps its free pages once a graph has used it.
//
// PyTorch counts the users of each, and for a while routes to it the streams that a filter accepts.
#pragma once

#include "history.h"
#include "library.h"
#include "other_gpus.h"

struct PrivatePool {
    MempoolId_t id;
    // Null if the memory comes from an allocator of the user's, which PyTorch's own one drives.
    std::shared_ptr<da_pool> child;
    int users = 0;
    // Whether other requests may fall back on it.
    bool use_on_oom = false;
    bool has_graphs = false;
    // What the paths of all the pools in which it has been used start with. It sleeps with that one.
    std::optional<std::string> home;
};

class PrivatePools {
  public:
    using Filter = std::function<bool(cudaStream_t)>;

    // Those that are under way, on all GPUs.
    static inline std::atomic<int> captures;

    // Adds a user, and makes the pool under `parent` if it is new. A null parent gives no child.
    PrivatePool retain(MempoolId_t id, const da_pool *parent) {
        PrivatePool made{id};
        if (parent && !find(id)) {
            const da_child_options options{.struct_size = sizeof options, .for_graphs = 1};
            da_pool *child;
            check(DA(da_pool_create_child)(parent, &options, &child));
            made.child.reset(child, DA(da_pool_destroy));
        }
        const std::lock_guard lock(mutex);
        PrivatePool &pool = pools.try_emplace(id, made).first->second;
        pool.users++;
        return pool;
    }

    // The child goes with the last copy of the result.
    PrivatePool release(MempoolId_t id) {
        const std::lock_guard lock(mutex);
        PrivatePool &pool = at(id);
        return --pool.users > 0 ? pool : pools.extract(id).mapped();
    }

    void begin_routing(const PrivatePool &pool, Filter filter, const std::string &path) {
        // A capture's filter accepts no stream until the capture has begun, which is next.
        std::shared_ptr<da_capture> capture;
        if (pool.child && !filter(c10::cuda::getCurrentCUDAStream())) capture = announce(pool);
        const std::lock_guard lock(mutex);
        routes.push_back({pool, std::move(filter), capture}), routing = true;
        auto &home = at(pool.id).home;
        home = home.value_or(path);
        home->erase(std::ranges::mismatch(*home, path).in1, home->end());
    }

    // Tells the pool of a capture that uses it, until the result is dropped.
    std::shared_ptr<da_capture> announce(const PrivatePool &pool) {
        da_capture *begun;
        check(DA(da_capture_begin)(pool.child.get(), &begun));
        captures++;
        OtherGpus::wait_for_finishing();
        const auto end = [](da_capture *it) { DA(da_capture_end)(it), captures--; };
        const std::shared_ptr<da_capture> capture(begun, end);
        const std::lock_guard lock(mutex);
        at(pool.id).has_graphs = true;
        return capture;
    }

    PrivatePool end_routing(MempoolId_t id) {
        std::unique_lock lock(mutex);
        const auto found = std::find_if(routes.rbegin(), routes.rend(),
                                        [&](const Route &it) { return it.pool.id == id; });
        TORCH_CHECK(found != routes.rend(), "no allocations are being routed to this pool");
        const Route ended = *found;
        routes.erase(std::next(found).base()), routing = !routes.empty();
        lock.unlock();
        return ended.pool;
    }

    // The latest route that takes a request on `stream`.
    std::optional<PrivatePool> route(cudaStream_t stream) {
        if (!routing) return std::nullopt;
        const std::lock_guard lock(mutex);
        for (auto it = routes.rbegin(); it != routes.rend(); ++it) {
            if (it->filter(stream)) return at(it->pool.id);
        }
        return std::nullopt;
    }

    void set_use_on_oom(MempoolId_t id, bool use) {
        const std::lock_guard lock(mutex);
        at(id).use_on_oom = use;
    }

    std::optional<PrivatePool> find(MempoolId_t id) {
        const std::lock_guard lock(mutex);
        return pools.contains(id) ? std::optional(at(id)) : std::nullopt;
    }

    // Those that have a child.
    std::vector<PrivatePool> list() {
        const std::lock_guard lock(mutex);
        std::vector<PrivatePool> all;
        for (const auto &[id, pool] : pools) {
            if (pool.child) all.push_back(pool);
        }
        return all;
    }

  private:
    struct Route {
        PrivatePool pool;
        Filter filter;
        std::shared_ptr<da_capture> capture;
    };

    PrivatePool &at(MempoolId_t id) {
        TORCH_CHECK(pools.contains(id), "there is no private pool ", id.first, ".", id.second);
        return pools.at(id);
    }

    std::atomic<bool> routing;
    // No pool is called while this is locked.
    std::mutex mutex;
    std::map<MempoolId_t, PrivatePool> pools;
    std::vector<Route> routes;
};
