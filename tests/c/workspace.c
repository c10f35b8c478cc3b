// What an engine with a workspace of its own needs: batches that are freed at once, addresses,
// wrapped memory that is pointed elsewhere, trimming, and mapped weights.
#include <stdint.h>

#include "expect.h"

#define MIB ((size_t)1 << 20)

static void a_childs_blocks_are_freed_at_once(void) {
    da_device *device;
    da_pool *pool, *batch;
    void *kept, *block;
    size_t size;
    OK(da_device_open("cpu", NULL, &device));
    OK(da_pool_create(device, 16 * MIB, &pool));
    OK(da_device_destroy(device));
    OK(da_pool_alloc(pool, MIB, 0, &kept));
    for (int round = 0; round < 9; round++) {
        OK(da_pool_create_child(pool, NULL, &batch));
        OK(da_pool_alloc(batch, 2 * MIB, 0, &block));
        OK(da_pool_alloc(batch, 3 * MIB, 0, &block));
        OK(da_pool_free_all(batch));
        OK(da_pool_destroy(batch));
        INVALID(da_pool_free(pool, block), "freed already");
    }
    OK(da_pool_get_block_size(pool, kept, &size));

    FAILS(da_pool_alloc(pool, 16 * MIB, 0, &block), DA_OUT_OF_MEMORY, "limit");
    EXPECT(da_last_error_requested() == 16 * MIB && da_last_error_live() == MIB);
    EXPECT(da_last_error_limit() == 16 * MIB);
    INVALID(da_pool_free_all(NULL), "null");
    EXPECT(!da_last_error_requested() && !da_last_error_live() && !da_last_error_limit());
    OK(da_pool_destroy(pool));
}

static void a_device_is_trimmed_and_an_arena_tells_its_address(void) {
    da_device *device;
    da_arena *arena;
    void *base, *data;
    size_t size;
    int is_host;
    OK(da_device_open("cpu", NULL, &device));
    OK(da_device_reserve(device, 8 * MIB));
    OK(da_device_trim(device, MIB));
    OK(da_device_size(device, &size));
    OK(da_device_is_host(device, &is_host));
    EXPECT(size == MIB && is_host);
    OK(da_device_data(device, &base));
    OK(da_arena_create(device, 0, &arena));
    INVALID(da_device_trim(device, 0), "belongs to");
    OK(da_device_destroy(device));
    OK(da_arena_data(arena, &data));
    EXPECT(data == base);
    INVALID(da_arena_data(NULL, &data), "null");
    OK(da_arena_destroy(arena));
}

static void wrapped_memory_is_pointed_elsewhere(void) {
    static _Alignas(64) char first[256], second[1024];
    da_device_options options = {.struct_size = sizeof options, .alignment = 8};
    da_device *device;
    da_arena *arena;
    da_mark mark;
    void *block;
    OK(da_device_wrap("cpu", second, sizeof second, &options, &device));
    INVALID(da_device_repoint(device, NULL, 1), "`data` is null");
    OK(da_device_repoint(device, first + 1, sizeof first - 1));
    OK(da_arena_create(device, 0, &arena));
    INVALID(da_device_repoint(device, second, sizeof second), "belongs to");
    OK(da_device_destroy(device));
    OK(da_arena_set_limit(arena, 600));
    OK(da_arena_mark(arena, &mark));
    OK(da_arena_alloc(arena, 1, 0, &block));

    FAILS(da_arena_repoint(arena, second, SIZE_MAX), DA_OVERFLOW, "overflow");
    OK(da_arena_alloc(arena, 1, 0, &block));
    EXPECT(block == first + 16);
    OK(da_arena_repoint(arena, second, sizeof second));
    INVALID(da_arena_rewind(arena, mark), "mark");
    OK(da_arena_alloc(arena, 600, 0, &block));
    EXPECT(block == second);
    FAILS(da_arena_alloc(arena, 1, 0, &block), DA_OUT_OF_MEMORY, "limit");
    OK(da_arena_destroy(arena));
}

static void weights_are_mapped_whatever_their_files_name(void) {
    const char *path = "weights-\xff";
    da_weights *weights;
    const void *data;
    size_t size;
    FILE *file = fopen(path, "wb");
    EXPECT(file && fputs("headerweights", file) >= 0 && fclose(file) == 0);
    OK(da_weights_map(path, &weights));
    EXPECT(remove(path) == 0);
    OK(da_weights_size(weights, &size));
    OK(da_weights_view(weights, 6, 7, 2, &data));
    EXPECT(size == 13 && memcmp(data, "weights", 7) == 0);
    INVALID(da_weights_view(weights, 6, 4, 4, &data), "not aligned");
    INVALID(da_weights_view(weights, 6, 8, 0, &data), "13 bytes");
    INVALID(da_weights_view(weights, 6, SIZE_MAX, 0, &data), "13 bytes");
    EXPECT(data == NULL);
    OK(da_weights_destroy(weights));
    INVALID(da_weights_destroy(weights), "destroyed already");
    FAILS(da_weights_map(path, &weights), DA_SYSTEM, "cannot map");
    INVALID(da_weights_map(NULL, &weights), "`path` is null");
}

int main(void) {
    a_childs_blocks_are_freed_at_once();
    a_device_is_trimmed_and_an_arena_tells_its_address();
    wrapped_memory_is_pointed_elsewhere();
    weights_are_mapped_whatever_their_files_name();
    return 0;
}
