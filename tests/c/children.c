// Child pools: limits, reservations, waiting, and being destroyed in any order.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>

#include "expect.h"

#define MIB ((size_t)1 << 20)

// A pool with a limit of 64 MiB, over `memory` or, if that is null, on the CPU.
static da_pool *new_pool(void *memory) {
    da_device *device;
    da_pool *pool;
    OK(memory ? da_device_wrap("cpu", memory, 64 * MIB, NULL, &device)
              : da_device_open("cpu", NULL, &device));
    OK(da_pool_create(device, 64 * MIB, &pool));
    OK(da_device_destroy(device));
    return pool;
}

static da_status try_child(const da_pool *parent, da_child_options options, da_pool **child) {
    options.struct_size = sizeof options;
    return da_pool_create_child(parent, &options, child);
}

static da_pool *new_child(const da_pool *parent, da_child_options options) {
    da_pool *child;
    OK(try_child(parent, options, &child));
    return child;
}

static da_pool_stats stats_of(const da_pool *pool) {
    da_pool_stats stats = {.struct_size = sizeof stats};
    OK(da_pool_get_stats(pool, &stats));
    return stats;
}

static size_t available(const da_pool *pool) {
    size_t size;
    OK(da_pool_available(pool, &size));
    return size;
}

static void *wait_for_room(void *parent) {
    return new_child(parent, (da_child_options){.reserve = 32 * MIB, .wait_ms = UINT64_MAX});
}

static void a_tenant_and_requests_share_a_pool(void *memory) {
    da_pool *pool = new_pool(memory), *refused;
    da_pool *tenant = new_child(pool, (da_child_options){.limit = 32 * MIB});
    void *weights, *block, *next;
    pthread_t waiter;
    EXPECT(stats_of(tenant).held_bytes == 0);
    OK(da_pool_alloc(tenant, 24 * MIB, 0, &weights));
    FAILS(da_pool_alloc(tenant, 16 * MIB, 0, &block), DA_OUT_OF_MEMORY, "child pool's limit is 32");
    EXPECT(stats_of(tenant).live_bytes == 24 * MIB && stats_of(pool).live_bytes == 24 * MIB);

    da_pool *request = new_child(pool, (da_child_options){.reserve = 32 * MIB});
    EXPECT(available(pool) == 8 * MIB);
    FAILS(try_child(pool, (da_child_options){.reserve = 32 * MIB, .wait_ms = 5}, &refused),
          DA_OUT_OF_MEMORY, "reserved 32");
    EXPECT(refused == NULL && pthread_create(&waiter, NULL, wait_for_room, pool) == 0);
    OK(da_pool_alloc(request, 32 * MIB, 0, &block));
    OK(da_pool_free(request, block));
    OK(da_pool_destroy(request));
    EXPECT(pthread_join(waiter, &next) == 0 && available(pool) == 8 * MIB);

    OK(da_pool_release_reservation(next));
    OK(da_pool_free(tenant, weights));
    OK(da_pool_alloc(pool, 64 * MIB, 0, &block));
    OK(da_pool_destroy(next));
    OK(da_pool_destroy(tenant));
    OK(da_pool_destroy(pool));
}

static void blocks_last_until_the_whole_family_is_destroyed(void) {
    static const int orders[][3] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}};
    for (size_t at = 0; at < sizeof orders / sizeof *orders; at++) {
        da_pool *pools[3] = {new_pool(NULL)};
        void *blocks[3];
        for (int depth = 0; depth < 3; depth++) {
            if (depth > 0) {
                pools[depth] = new_child(pools[depth - 1], (da_child_options){.reserve = MIB});
            }
            da_block_options options = {.struct_size = sizeof options, .max_size = depth * MIB};
            OK(da_pool_alloc_with(pools[depth], 1000, &options, &blocks[depth]));
            memset(blocks[depth], depth, 1000);
        }
        OK(da_pool_destroy(pools[orders[at][0]]));
        OK(da_pool_destroy(pools[orders[at][1]]));

        da_pool *last = pools[orders[at][2]];
        OK(da_pool_trim(last, 0));
        OK(da_pool_resize(last, blocks[2], 2 * MIB));
        for (int depth = 0; depth < 3; depth++) EXPECT(((char *)blocks[depth])[999] == depth);
        OK(da_pool_free(last, blocks[1]));
        INVALID(da_pool_free(last, blocks[1]), "freed already");
        OK(da_pool_destroy(last));
    }
}

static void a_cache_gives_way_to_a_reservation_and_cannot_take_it_back(void) {
    da_pool *pool = new_pool(NULL);
    da_kv_cache *cache;
    da_sequence *sequence;
    uint32_t prompt[64 * 16] = {0};
    size_t blocks;
    OK(da_kv_cache_create(pool, 1, MIB / 16, NULL, &cache));
    OK(da_kv_cache_lookup(cache, NULL, NULL, 0, &sequence));
    OK(da_sequence_grow(sequence, 64 * 16));
    OK(da_sequence_publish(sequence, prompt, 64 * 16));
    OK(da_sequence_truncate(sequence, 0));

    da_pool *headroom = new_child(pool, (da_child_options){.reserve = 48 * MIB});
    OK(da_kv_cache_available_blocks(cache, &blocks));
    EXPECT(blocks == 16);
    FAILS(da_sequence_grow(sequence, 17 * 16), DA_OUT_OF_MEMORY, "reserved 48");
    OK(da_pool_destroy(headroom));
    OK(da_sequence_grow(sequence, 64 * 16));
    OK(da_pool_destroy(pool));
    OK(da_kv_cache_destroy(cache));
    OK(da_sequence_destroy(sequence));
}

static void a_cache_keeps_its_pools_reservation(void) {
    da_pool *pool = new_pool(NULL);
    da_pool *child = new_child(pool, (da_child_options){.reserve = 48 * MIB});
    da_kv_cache *cache;
    OK(da_kv_cache_create(child, 1, 1024, NULL, &cache));
    OK(da_pool_destroy(child));
    EXPECT(available(pool) == 16 * MIB);
    OK(da_kv_cache_destroy(cache));
    EXPECT(available(pool) == 64 * MIB);
    OK(da_pool_destroy(pool));
}

static void peaks_and_limits_are_a_childs_own(void) {
    da_pool *pool = new_pool(NULL), *child;
    void *block;
    size_t size;
    OK(da_pool_create_child(pool, NULL, &child));
    OK(da_pool_get_limit(child, &size));
    EXPECT(size == 0 && available(child) == 64 * MIB);
    OK(da_pool_alloc(child, 8 * MIB, 0, &block));
    FAILS(da_pool_set_limit(child, 4 * MIB), DA_OUT_OF_MEMORY, "cannot lower");
    OK(da_pool_free(pool, block));
    OK(da_pool_set_limit(child, 4 * MIB));
    OK(da_pool_reset_peaks(child));
    EXPECT(stats_of(child).live_peak == 0 && stats_of(pool).live_peak == 8 * MIB);
    EXPECT(available(child) == 4 * MIB && available(pool) == 64 * MIB);
    OK(da_pool_get_device_memory(child, &size));
    EXPECT(size > 64 * MIB);
    OK(da_pool_destroy(child));
    OK(da_pool_destroy(pool));
}

static void bad_arguments_are_errors(void) {
    da_pool *pool = new_pool(NULL), *child;
    da_child_options no_size = {0}, for_ever = {.reserve = SIZE_MAX, .wait_ms = UINT64_MAX};
    INVALID(da_pool_create_child(NULL, NULL, &child), "null");
    INVALID(da_pool_create_child(pool, NULL, NULL), "null");
    INVALID(da_pool_create_child(pool, &no_size, &child), "struct_size");
    INVALID(da_pool_release_reservation(NULL), "null");
    FAILS(try_child(pool, for_ever, &child), DA_OUT_OF_MEMORY, "could ever be had");
    OK(da_pool_destroy(pool));
}

int main(void) {
    void *memory = aligned_alloc(256, 64 * MIB);
    EXPECT(memory != NULL);
    a_tenant_and_requests_share_a_pool(NULL);
    a_tenant_and_requests_share_a_pool(memory);
    free(memory);
    blocks_last_until_the_whole_family_is_destroyed();
    a_cache_gives_way_to_a_reservation_and_cannot_take_it_back();
    peaks_and_limits_are_a_childs_own();
    bad_arguments_are_errors();
    a_cache_keeps_its_pools_reservation();
    return 0;
}
