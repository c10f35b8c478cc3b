// An engine's memory from C: a pool under a limit, a shared shape, an arena in a pool block,
// and a plan.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device_arena.h"

static void check(da_status status) {
    if (status != DA_OK) {
        fprintf(stderr, "error: %s\n", da_last_error());
        exit(1);
    }
}

// One request, in an arena over a block of the pool.
static void serve(da_pool *pool, da_shape_cache *shapes, size_t tokens) {
    const size_t dims[] = {tokens, 384}, bytes = tokens * 384 * sizeof(float);
    void *workspace, *hidden, *scratch;
    da_device *device;
    da_arena *arena;
    da_shape *shape;
    const void *descriptor;

    if (da_pool_alloc(pool, 5 * bytes, 0, &workspace) == DA_OUT_OF_MEMORY) {
        printf("refused %zu tokens: %s\n", tokens, da_last_error());
        return;
    }
    check(da_device_wrap("cpu", workspace, 5 * bytes, NULL, &device));
    check(da_arena_create(device, 0, &arena));
    check(da_device_destroy(device)); // Only the handle: the arena has the device.

    check(da_shape_intern(shapes, DA_F32, dims, 2, &shape));
    check(da_shape_data(shape, &descriptor));
    check(da_arena_alloc(arena, bytes, 0, &hidden));
    for (int layer = 0; layer < 6; layer++) {
        da_mark before;
        check(da_arena_mark(arena, &before));
        check(da_arena_alloc(arena, 4 * bytes, 0, &scratch));
        memset(scratch, layer, 4 * bytes); // Kernels would run here.
        memcpy(hidden, scratch, bytes);
        check(da_arena_rewind(arena, before));
    }
    printf("served %lld tokens\n", (long long)((const int64_t *)descriptor)[1]);

    check(da_shape_destroy(shape));
    check(da_arena_destroy(arena));
    check(da_pool_free(pool, workspace));
}

static void plan(void) {
    const da_lifetime blocks[] = {
        {.struct_size = sizeof(da_lifetime), .lower = 0, .upper = 2, .size = 1024},
        {.struct_size = sizeof(da_lifetime), .lower = 1, .upper = 3, .size = 4096},
        {.struct_size = sizeof(da_lifetime), .lower = 2, .upper = 4, .size = 1024},
    };
    da_plan_result result = {.struct_size = sizeof result};
    size_t offsets[3];
    check(da_plan(blocks, 3, NULL, offsets, &result));
    printf("planned %zu bytes: offsets %zu, %zu, %zu\n", result.height, offsets[0], offsets[1],
           offsets[2]);
}

int main(void) {
    da_device *device;
    da_pool *pool;
    da_shape_cache *shapes;
    da_pool_stats stats = {.struct_size = sizeof stats};

    check(da_device_open("cpu", NULL, &device));
    check(da_pool_create(device, 8 << 20, &pool));
    check(da_device_destroy(device));
    check(da_shape_cache_create(pool, 0, &shapes));

    serve(pool, shapes, 128);
    serve(pool, shapes, 4096);
    serve(pool, shapes, 16);

    check(da_shape_cache_destroy(shapes));
    check(da_pool_trim(pool, 0));
    check(da_pool_get_stats(pool, &stats));
    printf("held %zu bytes at most, and %zu now\n", stats.held_peak, stats.held_bytes);
    check(da_pool_destroy(pool));

    plan();
    return 0;
}
