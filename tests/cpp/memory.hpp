// Devices, arenas, pools, resources and weights, as an engine uses them.
#pragma once

#include <unistd.h>

#include <array>
#include <list>
#include <thread>

#include "expect.hpp"
#include "marian_device.hpp"

inline void an_error_carries_the_figures() {
    const da::Pool pool = new_pool(8 * MIB);
    const da::Block kept = pool.alloc(5 * MIB);
    const da::Error busy = THROWN(pool.alloc(4 * MIB));
    const da::Error never = THROWN(pool.alloc(9 * MIB));
    const da::Error other = THROWN(da::Device("abacus"));
    EXPECT(is(busy, DA_OUT_OF_MEMORY, "limit is 8") && busy.is_temporary());
    EXPECT(busy.requested() == 4 * MIB && busy.live() == 5 * MIB && busy.limit() == 8 * MIB);
    EXPECT(never.requested() == 9 * MIB && !never.is_temporary());
    EXPECT(is(other, DA_INVALID_INPUT, "abacus") && other.requested() == 0 && other.limit() == 0);
}

inline void a_device_is_trimmed_and_keeps_its_address_in_an_arena() {
    da::Device device("cpu");
    device.reserve(16 * MIB);
    void *base = device.data();
    std::memset(base, 7, 16 * MIB);
    device.trim(2 * MIB);
    EXPECT(device.size() == 2 * MIB && all_are(base, 2 * MIB, 7));
    MISUSE(device.repoint(base, 1), "only wrapped memory");
    da::Arena arena(std::move(device), 4 * MIB);
    EXPECT(arena.data() == base && arena.alloc(1) == base && arena.data() == base);
    MISUSE(arena.repoint(base, 1), "only wrapped memory");
    EXPECT(THROWN(arena.alloc(4 * MIB)).limit() == 4 * MIB);
    arena.set_limit(0);
    arena.alloc(4 * MIB);
    arena.reset();
    arena.trim();
    EXPECT(arena.stats().held_bytes == 0);
}

inline void wrapped_memory_is_pointed_elsewhere() {
    alignas(256) std::array<char, 1024> small{};
    alignas(256) std::array<char, 4096> large{};
    da::Device device = da::Device::wrap(large.data(), large.size());
    device.repoint(small.data(), small.size());
    EXPECT(device.data() == small.data() && device.size() == small.size());
    da::Arena arena(std::move(device), 3000);
    THROWS(arena.alloc(2000), DA_OUT_OF_MEMORY, "capacity");
    MISUSE(arena.scope().repoint(large.data(), large.size()), "a scope cannot");
    arena.repoint(large.data(), large.size());
    EXPECT(arena.alloc(2000) == large.data());
    THROWS(arena.alloc(2000), DA_OUT_OF_MEMORY, "limit");
}

inline void zeroed_blocks_can_be_treated_as_one() {
    da::Arena arena = new_arena();
    std::memset(arena.alloc(MIB), 7, MIB);
    arena.reset();
    for (const std::size_t size : {1, 1000, 257}) arena.alloc_zeroed(size, 1024);
    EXPECT(arena.stats().used_bytes == 2560 && all_are(arena.data(), 2560, 0));

    const da::Pool pool = new_pool(MIB);
    std::memset(pool.alloc(MIB).data(), 7, MIB);
    EXPECT(all_are(pool.alloc_zeroed(1000).data(), 1024, 0));
}

inline void a_scope_frees_its_own_blocks_and_shuts_its_parent() {
    da::Arena arena = new_arena();
    void *result = std::memset(arena.alloc(256), 7, 256);
    {
        da::Scope scope = arena.scope();
        void *scratch = scope.alloc(MIB);
        MISUSE(arena.alloc(1), "open scope");
        MISUSE(arena.scope(), "open scope");
        MISUSE(arena.reset(), "open scope");
        THROWS(scope.scope().alloc(SIZE_MAX), DA_OVERFLOW, "overflows");
        scope.reset();
        EXPECT(scope.alloc_zeroed(MIB) == scratch);
    }
    EXPECT(arena.stats().used_bytes == 256 && all_are(result, 256, 7));
}

inline void a_block_is_labelled_and_grows_in_place() {
    const da::Pool pool = new_pool(8 * MIB);
    da::BlockOptions options;
    options.max_size = 64 * MIB;
    options.label = "keys";
    da::Block block = pool.alloc(100, options);
    block.resize(4 * MIB);
    THROWS(block.resize(9 * MIB), DA_OUT_OF_MEMORY, "limit");
    std::memset(block.data(), 1, block.size());
    block.use_on(nullptr);
    MISUSE(block.record_stream(&block), "no streams");
    EXPECT(block.size() == 4 * MIB && pool.report().find("keys") != std::string::npos);
    THROWS(pool.set_limit(MIB), DA_OUT_OF_MEMORY, "cannot lower");
    block.reset();
    pool.set_limit(MIB);
    pool.trim();
    EXPECT(!block && pool.limit() == MIB && pool.stats().held_bytes == 0);
}

inline void a_batch_is_freed_at_once_and_no_owner_loses_its_memory() {
    const da::Pool pool = new_pool(16 * MIB);
    const da::Block parameters = pool.alloc(MIB);
    const da::Pool batch = pool.child();
    for (int round = 0; round < 9; round++) {
        std::memset(batch.alloc_raw(4 * MIB), 1, 4 * MIB);
        std::memset(batch.child().alloc_raw(MIB), 1, MIB);
        pool.free_raw(batch.alloc_raw(1));
        batch.free_all();
        EXPECT(pool.stats().live_bytes == MIB);
    }
    MISUSE(pool.free_all(), "owns some");
    da::Block of_grandchild = batch.child().alloc(1);
    MISUSE(batch.free_all(), "owns some");
    of_grandchild.reset();
    {
        const da::PoolResource resource(batch);
        MISUSE(batch.free_all(), "owns some");
    }
    THROWS(batch.alloc(99 * MIB), DA_OUT_OF_MEMORY, "limit");
    batch.free_all();
}

inline void freeing_all_never_takes_a_block_of_another_thread() {
    const da::Pool pool = new_pool();
    const da::Pool child = pool.child();
    std::atomic<bool> is_done{false};
    std::thread worker([&] {
        for (int round = 0; round < 3000; round++) {
            const da::Error error = thrown_by([&] {
                const da::Block block = child.alloc(100);
                EXPECT(child.stats().live_bytes == 100);
            });
            EXPECT(error.status() == DA_OK || is(error, DA_INVALID_INPUT, "another thread"));
        }
        is_done = true;
    });
    while (!is_done) THROWN(pool.free_all());
    worker.join();
    pool.free_all();
}

inline void a_pool_sleeps_and_wakes_with_its_blocks() {
    const da::Pool pool = new_pool(8 * MIB);
    const da::Pool model = pool.child();
    const da::Block weights = model.alloc(4 * MIB);
    da::Block freed_in_its_sleep = model.alloc(2 * MIB);
    std::memset(weights.data(), 7, weights.size());
    const da::Slept slept = model.sleep(da::Pool(da::Device("file:target/cpp")));
    EXPECT(model.is_asleep() && slept.freed_bytes == 6 * MIB && slept.saved_bytes == 6 * MIB);
    THROWS(model.alloc(1), DA_ASLEEP, "asleep");
    freed_in_its_sleep.reset();

    da::Block other = pool.alloc(8 * MIB);
    EXPECT(THROWN(model.wake()).is_temporary());
    bool has_room = false;
    da::Wait waking = model.begin_wake([&] { has_room = true; });
    EXPECT(!waking.poll());
    other.reset();
    EXPECT(has_room && !waking.poll().value().request && !model.is_asleep());
    EXPECT(all_are(weights.data(), 4 * MIB, 7) && model.stats().live_bytes == 4 * MIB);

    EXPECT(model.sleep_discarding().freed_bytes >= 4 * MIB);
    model.wake();
    EXPECT(all_are(weights.data(), 4 * MIB, 0));

    // The owners may go while the pool sleeps, and before the Wait.
    da::Pool root = new_pool();
    da::Block block = root.alloc(MIB);
    root.sleep(pool);
    waking = root.begin_wake([] {});
    root = {};
    block = {};
    EXPECT(waking.poll());
}

inline void a_refusal_is_a_bad_alloc(std::pmr::memory_resource &memory) {
    std::pmr::vector<char> kept(1000, 7, &memory);
    std::size_t requested = 0;
    try {
        kept.resize(9 * MIB);
    } catch (const std::bad_alloc &refusal) {
        EXPECT(std::strstr(refusal.what(), "limit") != nullptr);
        requested = dynamic_cast<const da::BadAlloc &>(refusal).error().requested();
    }
    EXPECT(requested == 9 * MIB && all_are(kept.data(), 1000, 7));
    void *page = memory.allocate(1, 8192);
    EXPECT(reinterpret_cast<std::uintptr_t>(page) % 8192 == 0);
    memory.deallocate(page, 1, 8192);
}

inline void containers_use_an_arena_and_a_pool() {
    da::Arena arena = new_arena(8 * MIB);
    const da::Pool pool = new_pool(8 * MIB);
    da::ArenaResource in_arena(arena);
    da::PoolResource in_pool(pool);
    a_refusal_is_a_bad_alloc(in_arena);
    a_refusal_is_a_bad_alloc(in_pool);
    EXPECT(in_pool.is_equal(in_pool) && !in_pool.is_equal(in_arena));
    {
        const std::pmr::list<int> list({1, 2, 3}, &in_pool);
        EXPECT(pool.stats().live_blocks == 3);
        const da::Scope scope = arena.scope();
        MISUSE(in_arena.allocate(1), "open scope");
    }
    EXPECT(pool.stats().live_bytes == 0 && arena.stats().used_bytes > 1000);
}

inline void containers_are_refused_memory_that_the_host_cannot_use() {
    alignas(256) std::array<char, 1024> bytes{};
    da::Arena arena(da::Device::wrap(bytes.data(), 512, "other:0"));
    da::Scope scope = arena.scope();
    const da::Pool pool(da::Device::wrap(&bytes[512], 512, "other:0"));
    MISUSE(da::ArenaResource(scope), "the host can use");
    MISUSE(da::PoolResource(pool.child()), "the host can use");
}

inline void weights_are_viewed_in_their_file() {
    std::string path = "/tmp/weights-XXXXXX";
    const std::array<float, 4> values{1, 2, 3, 4};
    const int file = mkstemp(path.data());
    EXPECT(write(file, values.data(), sizeof values) == sizeof values && close(file) == 0);
    const da::Weights weights(path);
    EXPECT(unlink(path.c_str()) == 0);
    EXPECT(weights.size() == 16 && weights.view<float>(0, 4) == weights.data());
    EXPECT(weights.view<float>(8, 2)[1] == 4);
    MISUSE(weights.view<float>(8, 3), "16 bytes");
    MISUSE(weights.view<float>(0, SIZE_MAX / 4 + 2), "16 bytes");
    MISUSE(weights.view<float>(2, 1), "not aligned");
    THROWS(da::Weights(path), DA_SYSTEM, "cannot map");
}

inline void a_name_is_not_cut_at_a_zero_byte() {
    const std::string rest("\0.old", 5);
    char byte = 0;
    MISUSE(da::Weights(__FILE__ + rest), "zero byte");
    MISUSE(da::Device("cpu" + rest), "zero byte");
    MISUSE(da::Device::wrap(&byte, 1, "cpu" + rest), "zero byte");
}

// Marian adds a step to size(), and takes the new bytes to start where the old size() ended.
inline void marians_workspace_grows_in_one_piece_and_never_moves() {
    InPlaceDevice subclass({0, marian::DeviceType::cpu});
    marian::Device &device = subclass;
    const std::uint8_t *base = device.data();
    constexpr std::size_t STEP = 3 * MIB + 256;
    for (std::size_t steps = 0; steps < 5; steps++) {
        EXPECT(device.size() == steps * STEP);
        device.reserve(device.size() + STEP);
        std::memset(device.data() + steps * STEP, 7, STEP);
    }
    device.reserve(1);
    THROWS(device.reserve(SIZE_MAX), DA_OUT_OF_MEMORY, "capacity");
    EXPECT(device.data() == base && device.size() == 5 * STEP && all_are(base, 5 * STEP, 7));
}
