// Streams through the C interface, on the CUDA stand-in.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>

#include "expect.h"
#include "stand_in.h"

// The few driver calls needed here, so that no CUDA toolkit is.
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int gpu);
int cuDevicePrimaryCtxRelease_v2(int gpu);
int cuCtxSetCurrent(void *context);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamDestroy_v2(void *stream);
int cuStreamSynchronize(void *stream);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
int cuGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags);
int cuGraphLaunch(void *executable, void *stream);
int cuGraphDestroy(void *graph);
int cuGraphExecDestroy(void *executable);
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

static void a_peer_can_write_a_pools_blocks_once_it_is_allowed(void) {
    da_device *device;
    da_pool *pool;
    void *block, *start;
    size_t size;

    OK(da_device_open("cuda:0", NULL, &device));
    OK(da_device_allow_peer(device, 0));
    EXPECT(da_device_allow_peer(device, 2) == DA_UNAVAILABLE);
    OK(da_pool_create(device, 0, &pool));
    OK(da_device_destroy(device));
    OK(da_pool_alloc(pool, MIB, 0, &block));
    OK(da_pool_get_addresses(pool, &start, &size));
    EXPECT((uintptr_t)block - (uintptr_t)start < size);

    enter(1);
    EXPECT(cuMemsetD8Async(block, 5, MIB, NULL) != 0 && *stand_in_report("misuse") != 0);
    OK(da_pool_allow_peer(pool, 1));
    CU(cuMemsetD8Async(block, 5, MIB, NULL));
    EXPECT(first_byte(block, NULL) == 5);
    OK(da_pool_destroy(pool));
    CU(cuDevicePrimaryCtxRelease_v2(1));
    EXPECT(*stand_in_report("leaks") == 0);
}

static da_pool *open_pool(size_t limit) {
    da_device *device;
    da_pool *pool;
    enter(0);
    OK(da_device_open("cuda:0", NULL, &device));
    OK(da_pool_create(device, limit, &pool));
    OK(da_device_destroy(device));
    return pool;
}

static void close_pool(da_pool *pool) {
    OK(da_pool_destroy(pool));
    CU(cuDevicePrimaryCtxRelease_v2(0));
    EXPECT(*stand_in_report("leaks") == 0);
}

static void add_range(void *sum, void *start, size_t size) {
    (void)start;
    *(size_t *)sum += size;
}

static size_t listed_bytes(const da_pool *pool) {
    size_t sum = 0;
    OK(da_pool_list_pages(pool, add_range, &sum));
    return sum;
}

static void a_graph_has_its_memory_until_its_pool_is_destroyed(void) {
    const da_child_options for_graphs = {.struct_size = sizeof for_graphs, .for_graphs = 1};
    da_pool *pool = open_pool(8 * MIB), *memory;
    da_capture *capture;
    void *stream, *graph, *executable, *scratch, *other;

    CU(cuStreamCreate(&stream, NON_BLOCKING));
    OK(da_pool_alloc(pool, 8 * MIB, 0, &other));
    OK(da_pool_free(pool, other));
    CU(cuStreamSynchronize(NULL));
    OK(da_pool_create_child(pool, &for_graphs, &memory));
    EXPECT(da_capture_begin(pool, &capture) == DA_INVALID_INPUT && !capture);
    OK(da_capture_begin(memory, &capture));
    CU(cuStreamBeginCapture_v2(stream, 0));
    EXPECT(da_pool_trim(pool, 0) == DA_CAPTURING);
    for (int step = 0; step < 10; step++) {
        OK(da_pool_alloc_on(memory, 4 * MIB, 0, stream, &scratch));
        CU(cuMemsetD8Async(scratch, 7, 4 * MIB, stream));
        OK(da_pool_free(pool, scratch));
    }
    CU(cuStreamEndCapture(stream, &graph));
    OK(da_capture_end(capture));
    EXPECT(da_capture_end(capture) == DA_INVALID_INPUT);

    OK(da_pool_trim(pool, 0));
    EXPECT(listed_bytes(memory) == 4 * MIB && listed_bytes(pool) == 4 * MIB);
    EXPECT(da_pool_alloc_on(pool, 6 * MIB, 0, stream, &other) == DA_OUT_OF_MEMORY);
    const da_block_options at = {.struct_size = sizeof at, .stream = stream, .address = scratch};
    OK(da_pool_alloc_with(memory, 1, &at, &other));
    CU(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CU(cuGraphLaunch(executable, stream));
    EXPECT(other == scratch && first_byte(other, stream) == 7);

    CU(cuGraphExecDestroy(executable));
    CU(cuGraphDestroy(graph));
    OK(da_pool_destroy(memory));
    OK(da_pool_alloc_on(pool, 6 * MIB, 0, stream, &other));
    OK(da_pool_destroy(pool));
    CU(cuStreamDestroy_v2(stream));
    CU(cuDevicePrimaryCtxRelease_v2(0));
    EXPECT(*stand_in_report("leaks") == 0);
}

static void add_event(void *sums, da_event event, void *start, size_t size) {
    add_range((size_t *)sums + event, start, size);
}

static void a_transient_stream_can_go_while_its_work_is_queued(void) {
    da_pool *pool = open_pool(4 * MIB);
    void *stream, *recorded, *own, *next;
    size_t sums[3] = {0};

    CU(cuStreamCreate(&stream, NON_BLOCKING));
    OK(da_pool_add_transient_stream(pool, stream));
    OK(da_pool_alloc(pool, 2 * MIB, 0, &recorded));
    OK(da_pool_watch(pool, add_event, sums));
    OK(da_pool_record_stream(pool, recorded, stream));
    OK(da_pool_alloc_on(pool, 2 * MIB, 0, stream, &own));
    CU(cuMemsetD8Async(recorded, 1, 2 * MIB, stream));
    CU(cuMemsetD8Async(own, 1, 2 * MIB, stream));
    OK(da_pool_free(pool, recorded));
    OK(da_pool_free(pool, own));
    CU(cuStreamDestroy_v2(stream));
    EXPECT(sums[DA_EVENT_COMMITTED] == 4 * MIB && sums[DA_EVENT_FREE_COMPLETED] == 0);

    OK(da_pool_alloc(pool, 4 * MIB, 0, &next));
    EXPECT(stand_in_count("queued") == 0 && sums[DA_EVENT_FREE_COMPLETED] == 2 * MIB);
    OK(da_pool_free(pool, next));
    OK(da_pool_trim(pool, 0));
    EXPECT(sums[DA_EVENT_RELEASED] == sums[DA_EVENT_COMMITTED]);
    close_pool(pool);
}

static void a_stream_can_be_destroyed_after_one_call(void) {
    da_pool *pool = open_pool(2 * MIB);
    void *stream, *block;

    for (int value = 1; value < 4; value++) {
        CU(cuStreamCreate(&stream, NON_BLOCKING));
        OK(da_pool_alloc_on(pool, 2 * MIB, 0, stream, &block));
        CU(cuMemsetD8Async(block, value, 2 * MIB, stream));
        OK(da_pool_forget_stream(pool, stream));
        CU(cuStreamDestroy_v2(stream));
        EXPECT(first_byte(block, NULL) == value);
        OK(da_pool_free(pool, block));
    }
    EXPECT(da_pool_forget_stream(pool, NULL) == DA_INVALID_INPUT);
    close_pool(pool);
}

static void under_pytorchs_rules_freed_memory_stays_with_its_stream(void) {
    da_pool *pool = open_pool(0);
    void *stream, *first, *second;

    CU(cuStreamCreate(&stream, NON_BLOCKING));
    OK(da_pool_use_pytorch_rules(pool));
    OK(da_pool_alloc(pool, 2 * MIB, 0, &first));
    const size_t calls = stand_in_count("calls");
    OK(da_pool_free(pool, first));
    EXPECT(stand_in_count("calls") == calls);
    CU(cuStreamSynchronize(NULL));
    OK(da_pool_alloc_on(pool, 2 * MIB, 0, stream, &second));
    EXPECT(second != first);
    OK(da_pool_forget_stream(pool, stream));
    CU(cuStreamDestroy_v2(stream));
    close_pool(pool);
}

static void an_arena_over_wrapped_gpu_memory_is_pointed_elsewhere(void) {
    da_device *memory, *device;
    da_arena *arena;
    void *base, *block;
    int is_host;

    enter(0);
    OK(da_device_open("cuda:0", NULL, &memory));
    OK(da_device_reserve(memory, 2 * MIB));
    OK(da_device_data(memory, &base));
    char *second = (char *)base + MIB;
    CU(cuMemsetD8Async(base, 7, 2 * MIB, NULL));
    OK(da_device_wrap("cuda:0", base, MIB, NULL, &device));
    OK(da_device_is_host(device, &is_host));
    OK(da_arena_create(device, 0, &arena));
    OK(da_arena_repoint(arena, second, MIB));
    OK(da_arena_alloc_zeroed(arena, 1, 0, &block));
    EXPECT(!is_host && block == second);
    EXPECT(first_byte(second + 255, NULL) == 0 && first_byte(second + 256, NULL) == 7);
    OK(da_arena_destroy(arena));
    OK(da_device_destroy(device));
    OK(da_device_destroy(memory));
    CU(cuDevicePrimaryCtxRelease_v2(0));
}

int main(void) {
    an_arena_over_wrapped_gpu_memory_is_pointed_elsewhere();
    a_stream_can_be_destroyed_after_one_call();
    under_pytorchs_rules_freed_memory_stays_with_its_stream();
    a_graph_has_its_memory_until_its_pool_is_destroyed();
    a_transient_stream_can_go_while_its_work_is_queued();
    a_peer_can_write_a_pools_blocks_once_it_is_allowed();
    a_block_waits_for_its_second_stream_which_can_go_after_a_trim();
    each_threads_default_stream_is_a_stream_of_its_own();
    EXPECT(*stand_in_report("races") == 0);
    const char *misuse = stand_in_report("misuse");
    puts(*misuse ? misuse : "cuda: ok");
    return *misuse != 0;
}
