// A pool as PyTorch's CUDAPluggableAllocator; compare.py shows its use.
//
// NOT YET RUN ON A GPU OR WITH PYTORCH: it has been tested from C, on a stand-in driver.
//
// For inference on one stream only, since the hook cannot report that a tensor is used on a second.
// DEVICE_ARENA_LIMIT, in bytes, bounds each GPU's pool. The hook has no way to fail, so a request
// that is refused ends the process with the cause.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "device_arena.h"
#include "shim.h"

enum { MAX_GPUS = 64 };

static da_pool *pools[MAX_GPUS];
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
        snprintf(name, sizeof name, "cuda:%d", gpu);
        check(da_device_open(name, &options, &device));
        check(da_pool_create(device, limit(), &pools[gpu]));
        check(da_device_destroy(device));
    }
    pthread_mutex_unlock(&opening);
    return pools[gpu];
}

void *shim_alloc(size_t size, int gpu, void *stream) {
    void *block = NULL;
    if (size > 0) check(da_pool_alloc_on(pool_of(gpu), size, 0, stream, &block));
    return block;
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
