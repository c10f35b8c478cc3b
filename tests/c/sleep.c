// Pools that sleep and wake.
#include "expect.h"

#define MIB ((size_t)1 << 20)

static da_pool *new_pool(const char *name, size_t limit) {
    da_device *device;
    da_pool *pool;
    OK(da_device_open(name, NULL, &device));
    OK(da_pool_create(device, limit, &pool));
    OK(da_device_destroy(device));
    return pool;
}

static int is_asleep(const da_pool *pool) {
    int asleep;
    OK(da_pool_is_asleep(pool, &asleep));
    return asleep;
}

static void count(void *calls) { ++*(int *)calls; }

static void a_model_sleeps_in(const char *name) {
    da_pool *pool = new_pool("cpu", 4 * MIB), *target = new_pool(name, 0), *model, *same;
    void *weights, *other, *refused;
    size_t freed, saved;
    OK(da_pool_create_child(pool, NULL, &model));
    OK(da_pool_alloc(model, 3 * MIB, 0, &weights));
    memset(weights, 7, 3 * MIB);
    OK(da_pool_sleep(model, target, &freed, &saved));
    OK(da_pool_destroy(target));
    da_pool_stats stats = {.struct_size = sizeof stats};
    OK(da_pool_get_stats(pool, &stats));
    EXPECT(freed == 3 * MIB && saved == 3 * MIB && is_asleep(model) && !is_asleep(pool));
    EXPECT(stats.held_bytes == 0 && stats.sleeping_bytes == 3 * MIB);
    FAILS(da_pool_alloc(model, 1, 0, &refused), DA_ASLEEP, "asleep");

    OK(da_pool_alloc(pool, 4 * MIB, 0, &other));
    FAILS(da_pool_wake(model, 1), DA_OUT_OF_MEMORY, "cannot wake");
    EXPECT(da_last_error_is_temporary());
    da_wait *wait;
    int calls = 0;
    OK(da_pool_begin_wake(model, count, &calls, &wait));
    OK(da_wait_poll(wait, &same, NULL));
    EXPECT(same == NULL);
    calls = 0;
    OK(da_pool_free(pool, other));
    EXPECT(calls == 1);
    OK(da_wait_poll(wait, &same, NULL));
    EXPECT(same == model && !is_asleep(model) && ((char *)weights)[3 * MIB - 1] == 7);
    OK(da_wait_destroy(wait));

    OK(da_pool_sleep_discarding(model, NULL));
    OK(da_pool_wake(model, 0));
    EXPECT(((char *)weights)[MIB] == 0);
    INVALID(da_pool_sleep(model, NULL, NULL, NULL), "null");
    INVALID(da_pool_sleep(model, model, NULL, NULL), "itself");
    FAILS(da_pool_sleep(model, pool, NULL, NULL), DA_OUT_OF_MEMORY, "limit");
    // The family ends asleep, with its block.
    OK(da_pool_sleep_discarding(pool, NULL));
    OK(da_pool_destroy(model));
    OK(da_pool_destroy(pool));
}

int main(void) {
    a_model_sleeps_in("cpu");
    a_model_sleeps_in("file:.");
    return 0;
}
