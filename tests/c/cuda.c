// Streams through the C interface, and the PyTorch shim, on the CUDA stand-in.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>

#include "expect.h"
#include "shim.h"
#include "stand_in.h"

// The few driver calls needed here, so that no CUDA toolkit is.
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int gpu);
int cuDevicePrimaryCtxRelease_v2(int gpu);
int cuCtxSetCurrent(void *context);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamDestroy_v2(void *stream);
int cuStreamSynchronize(void *stream);
int cuMemsetD8Async(void *target, unsigned char value, size_t len, void *stream);
int cuMemcpyDtoHAsync_v2(void *target, const void *source, size_t len, void *stream);

enum { MIB = 1 << 20, NON_BLOCKING = 1 };
#define PER_THREAD ((void *)2)
#define CU(call) EXPECT((call) == 0)

static void enter(int gpu) {
    void *context;
    CU(cuInit(0));
    CU(cuDevicePrimaryCtxRetain(&context, gpu));
    CU(cuCtxSetCurrent(context));
}

static int first_byte(const void *block, void *stream) {
    unsigned char byte = 0;
    CU(cuMemcpyDtoHAsync_v2(&byte, block, 1, stream));
    CU(cuStreamSynchronize(stream));
    return byte;
}

static void a_block_waits_for_its_second_stream_which_can_go_after_a_trim(void) {
    da_device *device;
    da_pool *pool;
    void *own, *second, *block, *next;

    enter(0);
    CU(cuStreamCreate(&own, NON_BLOCKING));
    CU(cuStreamCreate(&second, NON_BLOCKING));
    OK(da_device_open("cuda:0", NULL, &device));
    OK(da_pool_create(device, 2 * MIB, &pool));
    OK(da_device_destroy(device));

    OK(da_pool_alloc_on(pool, 2 * MIB, 0, own, &block));
    OK(da_pool_use_on(pool, block, second));
    CU(cuMemsetD8Async(block, 1, MIB, second));
    OK(da_pool_free(pool, block));
    OK(da_pool_alloc_on(pool, 2 * MIB, 0, own, &next));
    CU(cuMemsetD8Async(next, 2, MIB, own));
    CU(cuStreamSynchronize(own));
    CU(cuStreamSynchronize(second));
    EXPECT(next == block && first_byte(next, own) == 2);

    OK(da_pool_free(pool, next));
    OK(da_pool_trim(pool, 0));
    CU(cuStreamDestroy_v2(own));
    CU(cuStreamDestroy_v2(second));
    OK(da_pool_alloc(pool, MIB, 0, &block));
    OK(da_pool_destroy(pool));
    CU(cuDevicePrimaryCtxRelease_v2(0));
    EXPECT(*stand_in_report("leaks") == 0);
}

static void the_shim_serves_requests_of_changing_length(int gpu, int on_null_stream) {
    void *stream = NULL;
    enter(gpu);
    if (!on_null_stream) CU(cuStreamCreate(&stream, NON_BLOCKING));
    void *weights = shim_alloc(MIB, gpu, stream);
    CU(cuMemsetD8Async(weights, 99, MIB, stream));

    for (int request = 1; request <= 50; request++) {
        const size_t size = (size_t)(request * 37 % 50 + 1) * 100001;
        void *scratch = shim_alloc(size, gpu, stream), *output = shim_alloc(size, gpu, stream);
        EXPECT((uintptr_t)scratch % 512 == 0 && (uintptr_t)output % 512 == 0);
        CU(cuMemsetD8Async(output, (unsigned char)request, size, stream));
        CU(cuMemsetD8Async(scratch, 0, size, stream));
        shim_free(scratch, size, gpu, stream);
        EXPECT(first_byte(output, stream) == request);
        shim_free(output, size, gpu, stream);
    }
    shim_free(shim_alloc(0, gpu, stream), 0, gpu, stream);
    EXPECT(first_byte(weights, stream) == 99 && shim_held_peak(gpu) == 12 * MIB);
}

struct fill {
    da_pool *pool;
    unsigned char value;
    void *block;
};

// Fills all of the pool on this thread's default stream, and frees it without waiting.
static void *fill_on_this_threads_stream(void *argument) {
    struct fill *fill = argument;
    enter(0);
    OK(da_pool_alloc_on(fill->pool, 2 * MIB, 0, PER_THREAD, &fill->block));
    CU(cuMemsetD8Async(fill->block, fill->value, MIB, PER_THREAD));
    OK(da_pool_free(fill->pool, fill->block));
    CU(cuDevicePrimaryCtxRelease_v2(0));
    return NULL;
}

static void each_threads_default_stream_is_a_stream_of_its_own(void) {
    da_device *device;
    struct fill fill;
    pthread_t thread;

    enter(0);
    OK(da_device_open("cuda:0", NULL, &device));
    OK(da_pool_create(device, 2 * MIB, &fill.pool));
    OK(da_device_destroy(device));
    fill.value = 1;
    EXPECT(pthread_create(&thread, NULL, fill_on_this_threads_stream, &fill) == 0);
    EXPECT(pthread_join(thread, NULL) == 0);
    fill.value = 2;
    fill_on_this_threads_stream(&fill);
    // Had the second fill not waited for the first, it would run now and be overwritten below.
    CU(cuStreamSynchronize(PER_THREAD));
    EXPECT(first_byte(fill.block, NULL) == 2);
    OK(da_pool_destroy(fill.pool));
    CU(cuDevicePrimaryCtxRelease_v2(0));
    EXPECT(*stand_in_report("leaks") == 0);
}

static void the_shim_keeps_a_block_for_a_recorded_stream(int gpu) {
    void *own, *second;
    enter(gpu);
    CU(cuStreamCreate(&own, NON_BLOCKING));
    CU(cuStreamCreate(&second, NON_BLOCKING));
    void *block = shim_alloc(MIB, gpu, own);
    CU(cuMemsetD8Async(block, 1, MIB, second));
    shim_record_stream(block, second);
    shim_record_stream(NULL, second);
    shim_record_stream(&own, second);
    shim_free(block, MIB, gpu, own);

    void *next = shim_alloc(MIB, gpu, own);
    CU(cuMemsetD8Async(next, 2, MIB, own));
    CU(cuStreamSynchronize(own));
    CU(cuStreamSynchronize(second));
    EXPECT(first_byte(next, own) == 2);
    EXPECT(shim_alloc_or_null((size_t)17 << 30, gpu, own) == NULL);
    EXPECT(shim_alloc_or_null(MIB, gpu, own) != NULL);
}

static void a_peer_can_write_a_pools_blocks_once_it_is_allowed(void) {
    da_device *device;
    da_pool *pool;
    void *block, *start;
    size_t size;

    OK(da_device_open("cuda:0", NULL, &device));
    OK(da_device_allow_peer(device, 1));
    EXPECT(da_device_allow_peer(device, 2) == DA_UNAVAILABLE);
    OK(da_pool_create(device, 0, &pool));
    OK(da_device_destroy(device));
    OK(da_pool_alloc(pool, MIB, 0, &block));
    OK(da_pool_get_addresses(pool, &start, &size));
    EXPECT((uintptr_t)block - (uintptr_t)start < size);

    enter(1);
    CU(cuMemsetD8Async(block, 5, MIB, NULL));
    EXPECT(first_byte(block, NULL) == 5);
    OK(da_pool_destroy(pool));
    CU(cuDevicePrimaryCtxRelease_v2(1));
    EXPECT(*stand_in_report("leaks") == 0);
}

int main(void) {
    a_peer_can_write_a_pools_blocks_once_it_is_allowed();
    a_block_waits_for_its_second_stream_which_can_go_after_a_trim();
    each_threads_default_stream_is_a_stream_of_its_own();
    the_shim_serves_requests_of_changing_length(0, 1);
    the_shim_serves_requests_of_changing_length(1, 0);
    the_shim_keeps_a_block_for_a_recorded_stream(0);
    the_shim_keeps_a_block_for_a_recorded_stream(1);
    const char *misuse = stand_in_report("misuse");
    puts(*misuse ? misuse : "cuda: ok");
    return *misuse != 0;
}
