// KV caches, sequences, admission and waiting.
#pragma once

#include <array>
#include <numeric>

#include "expect.hpp"

inline std::vector<std::uint32_t> tokens_up_to(std::size_t count) {
    std::vector<std::uint32_t> tokens(count);
    std::iota(tokens.begin(), tokens.end(), 0);
    return tokens;
}

inline void a_published_prefix_is_found_under_its_name_space_and_keys() {
    const da::KvCache cache(new_pool(64 * MIB), 8, 512);
    da::Prompt prompt = tokens_up_to(100);
    prompt.name_space = "tenant";
    prompt.keys = {{20, 30, "an image"}};
    da::Sequence first = cache.lookup(prompt);
    first.grow(100);
    std::memset(first.token_mut(1, 5), 7, 512);
    first.publish(prompt.tokens);

    da::Sequence beam = first.fork();
    beam.truncate(40);
    std::memset(beam.token_mut(1, 5), 9, 512);
    EXPECT(beam.table().size() == 3 && beam.table()[1] == first.table()[1]);
    beam.forget_before(32);
    EXPECT(beam.start() == 32 && beam.room() > 10000);
    const da::Sequence again = cache.lookup(prompt);
    EXPECT(again.size() == 96 && all_are(again.token(1, 5), 512, 7));
    EXPECT(cache.stats().hit_tokens == 96 && cache.peek(prompt.tokens) == 0);

    prompt.keys[0].bytes = "another";
    EXPECT(cache.peek(prompt) == 16);
    cache.clear();
    EXPECT(cache.peek(prompt) == 0);
    prompt.name_space += std::string(1, '\0') + "2";
    MISUSE(cache.peek(prompt), "zero byte");
}

inline void a_batch_grows_and_is_described_to_a_kernel() {
    const da::KvCache cache(new_pool(8 * MIB), 8, 512);
    da::Sequence first = cache.lookup();
    da::Sequence second = cache.lookup();
    const da::KvCache::Batch batch{{first, 20}, {second, 3}};
    EXPECT(cache.blocks_needed(batch) == 3 && cache.available_blocks() > 3);
    THROWS(cache.grow({{first, 1}, {second, 9999}}), DA_OUT_OF_MEMORY, "");
    cache.grow(batch);

    std::array<std::int32_t, 4> rows{};
    std::array<std::int32_t, 2> lengths{};
    da::KvTables tables;
    tables.sequences = tables.width = 2;
    tables.tokens = 23;
    tables.padded = rows.data();
    tables.lengths = lengths.data();
    cache.write_tables(batch, tables);
    EXPECT(lengths[0] == 20 && lengths[1] == 3);
    const auto *plane = static_cast<const char *>(cache.plane(2));
    EXPECT(plane + rows[1] * cache.block_stride() == first.token(2, 16));
}

inline void an_admission_keeps_its_room_or_says_whether_to_wait() {
    const da::Pool pool = new_pool(64 * MIB);
    const da::KvCache cache(pool, 8, 512);
    const auto prompt = tokens_up_to(1000);
    da::AdmitOptions options;
    options.reserve = 8 * MIB;
    auto [request, sequence] = cache.admit(prompt, 8192, options);
    da::Block rest = pool.alloc(pool.available());
    sequence.grow(8192);
    EXPECT(request.alloc(8 * MIB) && request.stats().live_bytes >= 32 * MIB);
    rest.reset();
    EXPECT(THROWN(cache.admit(prompt, 12000)).is_temporary());
    const da::Error never = THROWN(cache.admit(prompt, 20000));
    EXPECT(never.status() == DA_OUT_OF_MEMORY && !never.is_temporary());
    MISUSE(da::KvCache::admit_all({}, prompt, 1000), "caches");

    // A request's blocks are those of the pool that it is under.
    const da::Pool tenant = pool.child(8 * MIB);
    options.under = &tenant;
    THROWS(cache.admit(prompt, 1000, options), DA_OUT_OF_MEMORY, "no more than 8");
    options.reserve = 0;
    const da::Block block = cache.admit(prompt, 1000, options).first.alloc(1);
    MISUSE(tenant.free_all(), "owns some");

    const da::Pool inner = pool.child();
    const da::KvCache deeper(inner, 2, 64);
    const da::Admitted both = da::KvCache::admit_all({deeper, cache}, prompt, 1000);
    const da::Block of_both = both.request.alloc(1);
    EXPECT(both.sequences.size() == 2 && inner.stats().live_blocks > 0);
    MISUSE(inner.free_all(), "owns some");
}

inline void an_event_loop_is_woken_when_there_is_room() {
    const da::Pool pool = new_pool(64 * MIB);
    const da::KvCache cache(pool, 8, 512);
    da::Pool running = pool.child(reserving(48 * MIB));
    int wakes = 0;
    da::Wait gone = pool.begin_child(reserving(32 * MIB), [] { std::abort(); });
    da::Wait next = da::KvCache::begin_admission({cache}, tokens_up_to(10), 8192, [&] { wakes++; });
    EXPECT(!gone.poll() && !next.poll());
    gone = {};
    EXPECT(!next.poll());
    wakes = 0;
    running = {};
    EXPECT(wakes > 0);
    da::Admitted admitted = next.poll().value();
    admitted.sequences.at(0).grow(8192);
    EXPECT(admitted.request.stats().live_bytes >= 32 * MIB);
    MISUSE(next.poll(), "already");
    MISUSE(pool.begin_child({}, nullptr), "`on_room` is empty");
    EXPECT(pool.begin_child(reserving(MIB), [] {}).poll().value().request.alloc(MIB));
}
