// A pool for each GPU, as PyTorch's CUDAPluggableAllocator. shim.h says which function is for
// what, and compare.py shows their use.
//
// NOT YET RUN ON A GPU OR WITH PYTORCH: it has been tested from C, on a stand-in driver.
//
// DEVICE_ARENA_LIMIT, in bytes, bounds each GPU's pool.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "device_arena.h"
#include "shim.h"

enum { MAX_GPUS = 64 };

static da_pool *pools[MAX_GPUS];
// Where the addresses of each pool start.
static uintptr_t starts[MAX_GPUS];
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

static void die(const char *cause) {
    fprintf(stderr, "device-arena: %s\n", cause);
    abort();
}

static void check(da_status status) {
    if (status != DA_OK) die(da_last_error());
}

static size_t limit(void) {
    const char *text = getenv("DEVICE_ARENA_LIMIT");
    char *end;
    if (!text) return 0;
    const long long bytes = strtoll(text, &end, 10);
    if (bytes <= 0 || *end) die("DEVICE_ARENA_LIMIT must be a number of bytes");
    return (size_t)bytes;
}

static da_pool *pool_of(int gpu) {
    if (gpu < 0 || gpu >= MAX_GPUS) die("the GPU's index is out of range");
    pthread_mutex_lock(&opening);
    if (!pools[gpu]) {
        // PyTorch's own allocator aligns to 512, and cuBLAS chooses kernels by alignment.
        const da_device_options options = {.struct_size = sizeof options, .alignment = 512};
        char name[16];
        da_device *device;
        void *start;
        snprintf(name, sizeof name, "cuda:%d", gpu);
        check(da_device_open(name, &options, &device));
        check(da_device_data(device, &start));
        starts[gpu] = (uintptr_t)start;
        check(da_pool_create(device, limit(), &pools[gpu]));
        check(da_device_destroy(device));
    }
    pthread_mutex_unlock(&opening);
    return pools[gpu];
}

// The only pool that can have issued `block`: the one that starts closest below it.
static da_pool *pool_below(const void *block) {
    da_pool *pool = NULL;
    uintptr_t closest = 0;
    pthread_mutex_lock(&opening);
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) {
        if (closest < starts[gpu] && starts[gpu] <= (uintptr_t)block) {
            closest = starts[gpu];
            pool = pools[gpu];
        }
    }
    pthread_mutex_unlock(&opening);
    return pool;
}

void *shim_alloc(size_t size, int gpu, void *stream) {
    void *block = NULL;
    if (size > 0) check(da_pool_alloc_on(pool_of(gpu), size, 0, stream, &block));
    return block;
}

void *shim_alloc_or_null(size_t size, int gpu, void *stream) {
    void *block = NULL;
    const da_status status = da_pool_alloc_on(pool_of(gpu), size, 0, stream, &block);
    if (status != DA_OUT_OF_MEMORY) check(status);
    return block;
}

void shim_record_stream(void *block, void *stream) {
    da_pool *pool = pool_below(block);
    if (!pool) return;
    const da_status status = da_pool_use_on(pool, block, stream);
    // PyTorch also reports tensors over memory that is not the allocator's, as from_blob makes.
    if (status != DA_INVALID_INPUT) check(status);
}

void shim_free(void *block, size_t size, int gpu, void *stream) {
    (void)size, (void)stream; // The pool knows both.
    if (block) check(da_pool_free(pool_of(gpu), block));
}

size_t shim_held_peak(int gpu) {
    da_pool_stats stats = {.struct_size = sizeof stats};
    check(da_pool_get_stats(pool_of(gpu), &stats));
    return stats.held_peak;
}
