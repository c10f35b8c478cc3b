// Every mistake that the C interface promises to survive.
#include "expect.h"

static da_arena *new_arena(size_t limit) {
    da_device *device;
    da_arena *arena;
    OK(da_device_open("cpu", NULL, &device));
    OK(da_arena_create(device, limit, &arena));
    OK(da_device_destroy(device));
    return arena;
}

static da_pool *new_pool(size_t limit) {
    da_device *device;
    da_pool *pool;
    OK(da_device_open("cpu", NULL, &device));
    OK(da_pool_create(device, limit, &pool));
    INVALID(da_device_reserve(device, 1), "belongs to");
    OK(da_device_destroy(device));
    INVALID(da_device_destroy(device), "destroyed already");
    return pool;
}

static void null_arguments_are_errors(void) {
    da_arena *arena = new_arena(0), *no_arena;
    da_pool *pool = new_pool(0), *no_pool;
    da_device *device;
    da_shape_cache *cache;
    da_shape *shape;
    da_plan_result result = {.struct_size = sizeof result};
    void *block = &block;
    const void *data;
    const int64_t *words;
    size_t size;
    da_mark mark;

    INVALID(da_device_open(NULL, NULL, &device), "`name` is null");
    INVALID(da_device_open("cpu", NULL, NULL), "`device` is null");
    INVALID(da_device_wrap("cpu", NULL, 8, NULL, &device), "`data` is null");
    INVALID(da_device_reserve(NULL, 1), "null");
    INVALID(da_device_data(NULL, &block), "null");
    EXPECT(block == NULL);
    INVALID(da_device_size(NULL, &size), "null");
    INVALID(da_device_destroy(NULL), "null");
    INVALID(da_arena_create(NULL, 0, &no_arena), "null");
    INVALID(da_arena_alloc(NULL, 1, 0, &block), "null");
    INVALID(da_arena_alloc(arena, 1, 0, NULL), "null");
    INVALID(da_arena_mark(NULL, &mark), "null");
    INVALID(da_arena_mark(arena, NULL), "null");
    INVALID(da_arena_rewind(NULL, 1), "null");
    INVALID(da_arena_reset(NULL), "null");
    INVALID(da_arena_trim(NULL, 0), "null");
    INVALID(da_arena_get_stats(arena, NULL), "null");
    INVALID(da_pool_create(NULL, 0, &no_pool), "null");
    INVALID(da_pool_alloc(NULL, 1, 0, &block), "null");
    INVALID(da_pool_alloc(pool, 1, 0, NULL), "null");
    INVALID(da_pool_use_on(NULL, &block, NULL), "null");
    INVALID(da_pool_free(NULL, &block), "null");
    INVALID(da_pool_trim(NULL, 0), "null");
    INVALID(da_pool_forget_stream(NULL, NULL), "null");
    INVALID(da_pool_get_stats(pool, NULL), "null");
    INVALID(da_shape_cache_create(NULL, 0, &cache), "null");
    INVALID(da_shape_intern(NULL, DA_F32, NULL, 0, &shape), "null");
    INVALID(da_shape_host(NULL, &words, &size), "null");
    INVALID(da_shape_data(NULL, &data), "null");
    INVALID(da_plan(NULL, 1, NULL, &size, &result), "`blocks` is null");
    INVALID(da_plan(NULL, 0, NULL, NULL, NULL), "`result` is null");
    INVALID(da_pool_destroy((da_pool *)arena), "of its type");
    OK(da_arena_destroy(arena));
    OK(da_pool_destroy(pool));
}

static void a_device_grows_in_place_and_a_wrapped_one_does_not(void) {
    static _Alignas(256) char buffer[1000];
    da_device_options options = {.struct_size = sizeof options, .capacity = 1 << 20};
    da_device *device;
    void *first, *second;
    size_t size;

    OK(da_device_open("cpu", &options, &device));
    OK(da_device_data(device, &first));
    OK(da_device_reserve(device, 1 << 20));
    FAILS(da_device_reserve(device, 2 << 20), DA_OUT_OF_MEMORY, "1048576");
    OK(da_device_data(device, &second));
    OK(da_device_size(device, &size));
    EXPECT(first == second && size == 1 << 20);
    OK(da_device_destroy(device));

    OK(da_device_wrap("cpu", buffer + 1, 999, NULL, &device));
    OK(da_device_data(device, &first));
    EXPECT(first == buffer + 256);
    FAILS(da_device_reserve(device, 745), DA_OUT_OF_MEMORY, "744");
    OK(da_device_destroy(device));
    FAILS(da_device_wrap("cpu", buffer, SIZE_MAX, NULL, &device), DA_OVERFLOW, "overflow");
    INVALID(da_device_open("tpu", NULL, &device), "tpu");
    FAILS(da_device_open("opencl:0", NULL, &device), DA_UNAVAILABLE, "addresses");
}

static void stale_and_foreign_marks_are_errors(void) {
    da_arena *arena = new_arena(4096), *other = new_arena(0);
    da_arena_stats stats = {.struct_size = sizeof stats};
    da_mark early, late, foreign;
    void *first, *again;

    OK(da_arena_mark(arena, &early));
    OK(da_arena_mark(other, &foreign));
    OK(da_arena_alloc(arena, 100, 0, &first));
    OK(da_arena_mark(arena, &late));
    INVALID(da_arena_rewind(arena, foreign), "another arena");
    OK(da_arena_rewind(arena, early));
    INVALID(da_arena_rewind(arena, late), "rewound past");
    OK(da_arena_alloc(arena, 1000, 0, &again));
    OK(da_arena_get_stats(arena, &stats));
    EXPECT(again == first && stats.used_bytes == 1024);
    OK(da_arena_rewind(arena, early));
    OK(da_arena_reset(arena));
    INVALID(da_arena_rewind(arena, early), "reset");
    INVALID(da_arena_alloc(arena, 1, 3, &first), "power of two");
    FAILS(da_arena_alloc(arena, 4097, 0, &first), DA_OUT_OF_MEMORY, "limit");
    FAILS(da_arena_alloc(arena, SIZE_MAX, 0, &first), DA_OVERFLOW, "overflow");
    OK(da_arena_trim(arena, 0));
    OK(da_arena_get_stats(arena, &stats));
    EXPECT(stats.held_bytes == 0 && stats.peak_bytes == 1024);
    OK(da_arena_destroy(arena));
    OK(da_arena_destroy(other));
}

static void wrong_frees_change_nothing(void) {
    da_pool *pool = new_pool(1 << 20), *other = new_pool(0);
    da_pool_stats stats = {.struct_size = sizeof stats};
    void *freed, *kept, *empty;

    OK(da_pool_alloc(pool, 100, 0, &freed));
    OK(da_pool_alloc(pool, 0, 0, &empty));
    OK(da_pool_alloc(pool, 1000, 8192, &kept));
    EXPECT((uintptr_t)kept % 8192 == 0 && empty != kept && empty != freed);
    OK(da_pool_free(pool, freed));
    INVALID(da_pool_free(pool, freed), "freed already");
    INVALID(da_pool_free(pool, (char *)kept + 256), "never issued");
    INVALID(da_pool_free(other, kept), "never issued");
    INVALID(da_pool_free(pool, NULL), "0x0");
    INVALID(da_pool_alloc_on(pool, 1, 0, &stats, &freed), "no streams");
    OK(da_pool_get_stats(pool, &stats));
    EXPECT(stats.live_blocks == 2 && stats.live_bytes == 1001);
    OK(da_pool_destroy(pool));
    OK(da_pool_destroy(other));
}

static void shapes_are_shared_checked_and_outlive_their_cache(void) {
    const int64_t good[] = {2, 2, 3, 3, 1, DA_F32, 1, 'c'}, bad[] = {2, 2, 3, 3, 1, DA_F32, 1, 'x'};
    const size_t dims[] = {2, 3};
    da_pool *pool = new_pool(0);
    da_shape_cache *cache;
    da_shape *a, *b, *none;
    const int64_t *words;
    const void *data;
    size_t count;

    OK(da_shape_cache_create(pool, 0, &cache));
    OK(da_shape_intern(cache, DA_F32, dims, 2, &a));
    OK(da_shape_intern_descriptor(cache, good, 8, &b));
    INVALID(da_shape_intern_descriptor(cache, bad, 8, &none), "order");
    INVALID(da_shape_intern_descriptor(cache, NULL, 8, &none), "null");
    INVALID(da_shape_intern(cache, DA_F32 + DA_UNSIGNED, dims, 2, &none), "element type");
    INVALID(da_shape_intern(cache, DA_F32, dims, 33, &none), "rank 33");
    INVALID(da_shape_intern(cache, DA_F6E2M3, dims, 2, &none), "whole bytes");
    INVALID(da_shape_intern_quantized(cache, dims, 2, 32, 18, &none), "groups");
    da_shape *packed, *quantized;
    OK(da_shape_intern(cache, DA_F4, dims, 2, &packed));
    OK(da_shape_byte_len(packed, &count));
    EXPECT(count == 3);
    OK(da_shape_intern_quantized(cache, (size_t[]){2, 64}, 2, 32, 18, &quantized));
    OK(da_shape_byte_len(quantized, &count));
    EXPECT(count == 2 * 2 * 18);
    OK(da_shape_destroy(packed));
    OK(da_shape_destroy(quantized));
    OK(da_shape_cache_destroy(cache));
    OK(da_pool_destroy(pool));
    OK(da_shape_host(a, &words, &count));
    OK(da_shape_data(b, &data));
    EXPECT(data == words && count == 8 && memcmp(words, good, sizeof good) == 0);
    OK(da_shape_destroy(a));
    OK(da_shape_destroy(b));
}

static void a_plan_keeps_fixed_offsets_and_its_capacity(void) {
    const da_lifetime blocks[2] = {
        {.struct_size = sizeof blocks[0], .upper = 2, .size = 256, .is_fixed = 1, .fixed_offset = 256},
        {.struct_size = sizeof blocks[0], .lower = 1, .upper = 3, .size = 256},
    };
    const da_plan_options options = {.struct_size = sizeof options, .capacity = 511};
    da_plan_result result = {.struct_size = sizeof result};
    size_t offsets[2];

    OK(da_plan(blocks, 2, NULL, offsets, &result));
    EXPECT(offsets[0] == 256 && offsets[1] == 0 && result.height == 512 && result.optimal == 1);
    FAILS(da_plan(blocks, 2, &options, offsets, &result), DA_CANNOT_FIT, "511");
    INVALID(da_plan(blocks, SIZE_MAX, NULL, offsets, &result), "at most");
}

// As from a program that forgot the size, or was built with another version's header.
static void a_struct_of_another_size_is_refused_and_left_alone(void) {
    da_pool *pool = new_pool(0);
    for (int change = -8; change <= 8; change += 16) {
        da_pool_stats stats = {.struct_size = sizeof stats + change, .live_bytes = 7};
        INVALID(da_pool_get_stats(pool, &stats), "struct_size");
        EXPECT(stats.live_bytes == 7);
        const da_block_options options = {.struct_size = sizeof options + change};
        void *block;
        INVALID(da_pool_alloc_with(pool, 1, &options, &block), "this library's header");
    }
    const da_lifetime blocks[2] = {{.struct_size = sizeof blocks[0], .upper = 1}, {.upper = 1}};
    da_plan_result result = {.struct_size = sizeof result};
    size_t offsets[2];
    INVALID(da_plan(blocks, 2, NULL, offsets, &result), "struct_size of 0");
    OK(da_pool_destroy(pool));
}

int main(void) {
    EXPECT(strcmp(da_last_error(), "") == 0);
    null_arguments_are_errors();
    a_device_grows_in_place_and_a_wrapped_one_does_not();
    stale_and_foreign_marks_are_errors();
    wrong_frees_change_nothing();
    shapes_are_shared_checked_and_outlive_their_cache();
    a_plan_keeps_fixed_offsets_and_its_capacity();
    a_struct_of_another_size_is_refused_and_left_alone();
    puts("misuse: ok");
    return 0;
}
