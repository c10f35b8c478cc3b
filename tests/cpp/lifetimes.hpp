// Owners that go in any order, are moved, or fail half-way. AddressSanitizer sees what they leak.
#pragma once

#include <array>
#include <type_traits>

#include "expect.hpp"
#include "kv_cache.hpp"

// While this is positive, it counts the calls of `new` down, and the one that reaches 0 throws.
inline std::atomic<int> news_until_failure{0};

template <class Owner>
constexpr bool is_move_only = std::is_nothrow_move_constructible_v<Owner> &&
    std::is_nothrow_move_assignable_v<Owner> && !std::is_copy_constructible_v<Owner> &&
    !std::is_copy_assignable_v<Owner>;

// `use` throws unless the owner has something.
template <class Owner, class Use> void moves(Owner first, Owner second, Use use) {
    static_assert(is_move_only<Owner>);
    Owner &same = first;
    first = std::move(same);
    use(first);
    second = std::move(first);
    use(second);
    Owner third(std::move(second));
    use(third);
    // NOLINTNEXTLINE(bugprone-use-after-move): that is the test.
    for (Owner *empty : {&first, &second}) {
        EXPECT(!*empty);
        MISUSE(use(*empty), "moved from");
    }
    std::swap(first, third);
    use(first);
}

inline void owners_move_and_leave_empty_ones() {
    const da::Pool pool = new_pool();
    const da::KvCache cache(pool, 1, 64);
    da::Arena arena = new_arena();
    const auto allocates = [](auto &it) { EXPECT(it.alloc(1)); };
    moves(da::Device("cpu"), da::Device("cpu"), [](auto &it) { it.reserve(1); });
    moves(new_arena(), new_arena(), allocates);
    moves(arena.scope(), new_arena().scope(), allocates);
    moves(new_pool(), pool.child(), allocates);
    moves(pool.child(), new_pool(), allocates);
    moves(pool.alloc(1), pool.alloc(2), [](auto &it) { it.use_on(nullptr); });
    moves(cache.lookup(), cache.lookup(), [](auto &it) { it.grow(1); });
    moves(da::KvCache(pool, 1, 64), da::KvCache(pool, 1, 64), [](auto &it) { it.peek({}); });
    moves(da::Weights(__FILE__), da::Weights(__FILE__), [](auto &it) { it.size(); });
    EXPECT(pool.stats().live_bytes == 0 && arena.stats().used_bytes == 0);

    const da::Pool full = new_pool(MIB);
    const da::Block all = full.alloc(MIB);
    const auto waiting = [&] { return full.begin_child(reserving(MIB), [] {}); };
    moves(waiting(), waiting(), [](auto &it) { EXPECT(!it.poll()); });
    MISUSE(da::Arena(da::Device()), "moved from");
    MISUSE(da::Pool(da::Device()), "moved from");
    MISUSE(da::PoolResource(da::Pool()), "moved from");
    MISUSE(da::KvCache(da::Pool(), 1, 1), "moved from");
}

inline void a_family_goes_in_every_order() {
    std::array<int, 6> order{0, 1, 2, 3, 4, 5};
    do {
        da::Pool pool = new_pool();
        da::Pool child = pool.child();
        da::Block block = child.alloc_zeroed(100);
        std::optional<da::PoolResource> resource(child);
        da::KvCache cache(child, 1, 64);
        da::Sequence sequence = cache.lookup();
        sequence.grow(1);
        for (const int next : order) {
            if (next == 0) pool = {};
            if (next == 1) child = {};
            if (next == 2) block = {};
            if (next == 3) resource.reset();
            if (next == 4) cache = {};
            if (next == 5) sequence = {};
            EXPECT(!pool || pool.alloc(100));
            EXPECT(!child || child.alloc(100));
            EXPECT(!resource || std::pmr::vector<char>(100, 7, &*resource).back() == 7);
            EXPECT(!cache || cache.admit({}, 1).first.alloc(100));
            EXPECT(!sequence || all_are(sequence.token(0, 0), 64, 0));
            EXPECT(!block || all_are(block.data(), 100, 0));
        }
    } while (std::next_permutation(order.begin(), order.end()));
}

inline void an_arena_and_its_scopes_go_in_every_order() {
    std::array<std::size_t, 4> order{0, 1, 2, 3};
    do {
        std::array<da::Arena, 4> levels{new_arena()};
        std::array<void *, 4> blocks{};
        for (std::size_t at = 0; at < 4; at++) {
            if (at > 0) levels[at] = levels[at - 1].scope();
            // One scope has no block, so two start at the same point.
            if (at != 1) blocks[at] = std::memset(levels[at].alloc(256), 7, 256);
        }
        for (const std::size_t next : order) {
            levels[next] = {};
            bool is_innermost = true;
            for (std::size_t at = 4; at-- > 0;) {
                if (!levels[at]) continue;
                if (std::exchange(is_innermost, false)) {
                    EXPECT(levels[at].stats().used_bytes == 256 * std::max<std::size_t>(at, 1));
                    levels[at].scope().alloc_zeroed(4096);
                } else {
                    MISUSE(levels[at].alloc(1), "open scope");
                }
                EXPECT(blocks[at] == nullptr || all_are(blocks[at], 256, 7));
            }
        }
    } while (std::next_permutation(order.begin(), order.end()));
}

inline void a_resource_outlives_its_scope_and_its_arena() {
    da::Scope scope = new_arena().scope();
    da::ArenaResource resource(scope);
    std::pmr::vector<char> bytes(100, 7, &resource);
    scope = {};
    bytes.resize(MIB, 7);
    EXPECT(all_are(bytes.data(), MIB, 7));
}

inline void a_childs_reservation_ends_with_it_although_a_block_stays() {
    const da::Pool pool = new_pool(8 * MIB);
    const da::Block block = pool.child(reserving(8 * MIB)).alloc(MIB);
    EXPECT(pool.available() == 7 * MIB);
}

inline void a_destroyed_pool_calls_no_hook_although_a_child_stays() {
    da::Pool pool = new_pool(MIB);
    const da::Pool child = pool.child();
    int calls = 0;
    const auto hook = [](void *count, std::size_t, const char *) {
        ++*static_cast<int *>(count);
        return 0;
    };
    da::check(da_pool_on_out_of_memory(pool.get(), hook, &calls));
    const da::Block all = child.alloc(MIB);
    THROWS(child.alloc(1), DA_OUT_OF_MEMORY, "limit");
    pool = {};
    THROWS(child.alloc(1), DA_OUT_OF_MEMORY, "limit");
    EXPECT(calls == 1);
}

inline void a_destroyed_pool_calls_nothing_although_its_resource_stays() {
    const auto hook = [](void *count, std::size_t, const char *) {
        ++*static_cast<int *>(count);
        return 0;
    };
    const auto watcher = [](void *count, da_event, void *, std::size_t) {
        ++*static_cast<int *>(count);
    };
    for (const bool is_child : {false, true}) {
        da::Pool pool = is_child ? new_pool().child(MIB) : new_pool(MIB);
        da::PoolResource resource(pool);
        int calls = 0;
        da::check(da_pool_on_out_of_memory(pool.get(), hook, &calls));
        if (!is_child) da::check(da_pool_watch(pool.get(), watcher, &calls));
        pool = {};
        const std::pmr::vector<char> all(MIB, 7, &resource);
        bool is_refused = false;
        try {
            const std::pmr::vector<char> more(1, 7, &resource);
        } catch (const std::bad_alloc &) {
            is_refused = true;
        }
        EXPECT(is_refused && calls == 0);
    }
}

inline void a_destroyed_pool_leaves_the_last_error_alone() {
    da::Pool in_file(da::Device("file:target/cpp"));
    da::Pool child = in_file.child();
    MISUSE(da::Device("abacus"), "abacus");
    child = {};
    in_file = {};
    EXPECT(std::strstr(da_last_error(), "abacus") != nullptr);
}

inline void a_sequence_keeps_the_raw_blocks_of_its_family() {
    for (int way = 0; way < 4; way++) {
        da::Pool pool = new_pool();
        da::KvCache cache(pool, 1, 64);
        const void *raw = std::memset(pool.alloc_raw(2 * MIB), 7, 2 * MIB);
        da::Sequence sequence = cache.lookup();
        if (way == 1) sequence = sequence.fork();
        if (way == 2) sequence = cache.admit({}, 1).second;
        if (way == 3) {
            da::Wait wait = da::KvCache::begin_admission({cache}, {}, 1, [] {});
            sequence = std::move(wait.poll().value().sequences.front());
        }
        pool.set_limit(4 * MIB);
        pool = {};
        cache = {};
        sequence.grow(sequence.room());
        EXPECT(sequence.size() * 64 <= 2 * MIB && all_are(raw, 2 * MIB, 7));
    }
}

inline void a_failure_of_any_new_loses_nothing() {
    const da::Pool pool = new_pool(64 * MIB);
    da::Arena arena = new_arena();
    const auto work = [&] {
        new_arena().alloc(1);
        EXPECT(new_pool().alloc(1));
        arena.scope().scope().alloc(1);
        const da::Pool child = pool.child(reserving(MIB));
        const da::Block block = child.alloc(1);
        EXPECT(!child.report().empty());
        const da::KvCache cache(child, 1, 64);
        cache.admit(tokens_up_to(20), 20).second.grow(20);
        EXPECT(da::KvCache::begin_admission({cache}, tokens_up_to(20), 20, [] {}).poll());
        THROWS(child.alloc(99 * MIB), DA_OUT_OF_MEMORY, "limit");
    };
    int failures = 0;
    for (bool has_failed = true; has_failed; failures++) {
        news_until_failure = failures + 1;
        try {
            work();
        } catch (const std::bad_alloc &) {
            EXPECT(news_until_failure == 0);
        }
        has_failed = news_until_failure.exchange(0) == 0;
        EXPECT(pool.available() == 64 * MIB && arena.stats().used_bytes == 0);
        pool.free_all();
        arena.reset();
    }
    EXPECT(failures > 20);
}
