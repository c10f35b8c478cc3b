// The movable limit and its hook, zeroed and resized blocks, reports, recording and forks.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "expect.h"

#define MIB ((size_t)1 << 20)

static da_pool *new_pool(da_pool_options options) {
    da_device *device;
    da_pool *pool;
    options.struct_size = sizeof options;
    OK(da_device_open("cpu", NULL, &device));
    OK(da_pool_create_with(device, &options, &pool));
    OK(da_device_destroy(device));
    return pool;
}

static da_pool_stats stats_of(const da_pool *pool) {
    da_pool_stats stats = {.struct_size = sizeof stats};
    OK(da_pool_get_stats(pool, &stats));
    return stats;
}

static int all_are(const void *start, size_t len, unsigned char value) {
    const unsigned char *bytes = start;
    return bytes[0] == value && memcmp(bytes, bytes + 1, len - 1) == 0;
}

static void the_limit_moves(void) {
    da_pool *pool = new_pool((da_pool_options){.limit = 64 * MIB});
    void *kept, *block;
    size_t size;
    OK(da_pool_alloc(pool, 8 * MIB, 0, &kept));
    OK(da_pool_alloc(pool, 48 * MIB, 0, &block));
    OK(da_pool_free(pool, block));
    OK(da_pool_set_limit(pool, 16 * MIB));
    OK(da_pool_available(pool, &size));
    EXPECT(size == 8 * MIB && stats_of(pool).held_bytes <= 16 * MIB);
    FAILS(da_pool_alloc(pool, 9 * MIB, 0, &block), DA_OUT_OF_MEMORY, "limit is 16");
    FAILS(da_pool_set_limit(pool, 4 * MIB), DA_OUT_OF_MEMORY, "cannot lower");
    OK(da_pool_get_limit(pool, &size));
    EXPECT(size == 16 * MIB);
    OK(da_pool_set_limit(pool, 0));
    OK(da_pool_get_limit(pool, &size));
    EXPECT(size == 0);
    OK(da_pool_alloc(pool, 100 * MIB, 0, &block));
    OK(da_pool_destroy(pool));
}

static void an_arena_has_a_movable_limit_and_zeros(void) {
    da_device *device;
    da_arena *arena;
    void *block, *again;
    OK(da_device_open("cpu", NULL, &device));
    OK(da_arena_create(device, 4 * MIB, &arena));
    OK(da_device_destroy(device));
    FAILS(da_arena_alloc_zeroed(arena, 8 * MIB, 0, &block), DA_OUT_OF_MEMORY, "limit");
    OK(da_arena_set_limit(arena, 0));
    OK(da_arena_alloc(arena, 8 * MIB, 0, &block));
    memset(block, 7, 1000);
    FAILS(da_arena_set_limit(arena, 2 * MIB), DA_OUT_OF_MEMORY, "reset it first");
    OK(da_arena_reset(arena));
    OK(da_arena_set_limit(arena, 2 * MIB));
    OK(da_arena_alloc_zeroed(arena, 1000, 0, &again));
    EXPECT(again == block && all_are(again, 1000, 0));
    FAILS(da_arena_alloc(arena, 2 * MIB, 0, &block), DA_OUT_OF_MEMORY, "limit");
    OK(da_arena_destroy(arena));
}

typedef struct {
    da_pool *pool;
    void *spare;
    size_t calls, requested;
} shedder;

static int shed(void *context, size_t requested, const char *message) {
    shedder *self = context;
    void *spare = self->spare;
    EXPECT(strstr(message, "cannot allocate"));
    *self = (shedder){self->pool, NULL, self->calls + 1, requested};
    return spare && da_pool_free(self->pool, spare) == DA_OK;
}

static void the_hook_can_make_room(void) {
    da_pool *pool = new_pool((da_pool_options){.limit = 16 * MIB});
    const da_block_options growing = {.struct_size = sizeof growing, .max_size = 32 * MIB};
    shedder state = {.pool = pool};
    da_kv_cache *cache;
    da_sequence *sequence;
    void *block, *other;
    OK(da_pool_on_out_of_memory(pool, shed, &state));
    OK(da_pool_alloc_with(pool, 10 * MIB, &growing, &state.spare));
    OK(da_pool_alloc_with(pool, 0, &growing, &block));
    OK(da_pool_resize(pool, block, 12 * MIB));
    EXPECT(state.calls == 1 && state.requested == 12 * MIB);
    FAILS(da_pool_alloc(pool, 6 * MIB, 0, &other), DA_OUT_OF_MEMORY, "limit");
    EXPECT(state.calls == 2);
    OK(da_pool_on_out_of_memory(pool, NULL, NULL));
    FAILS(da_pool_alloc(pool, 6 * MIB, 0, &other), DA_OUT_OF_MEMORY, "limit");

    // The hook goes with the pool's handle, though a cache keeps the pool.
    OK(da_pool_on_out_of_memory(pool, shed, &state));
    OK(da_kv_cache_create(pool, 1, MIB / 16, NULL, &cache));
    OK(da_pool_destroy(pool));
    OK(da_kv_cache_lookup(cache, NULL, NULL, 0, &sequence));
    EXPECT(da_sequence_grow(sequence, 17 * 16) == DA_OUT_OF_MEMORY && state.calls == 2);
    OK(da_sequence_destroy(sequence));
    OK(da_kv_cache_destroy(cache));
}

static void blocks_are_zeroed_and_resized_in_place(void) {
    da_pool *pool = new_pool((da_pool_options){.limit = 8 * MIB});
    da_block_options options = {.struct_size = sizeof options, .zeroed = 1};
    void *plain;
    void *block;
    for (size_t size = 100; size < 2 * MIB; size *= 100) {
        OK(da_pool_alloc(pool, size, 0, &plain));
        memset(plain, 7, size);
        OK(da_pool_free(pool, plain));
        OK(da_pool_alloc_with(pool, size, &options, &block));
        EXPECT(block == plain && all_are(block, size, 0));
        INVALID(da_pool_resize(pool, block, 1), "not growable");
        OK(da_pool_free(pool, block));
    }
    options.max_size = 64 * MIB;
    INVALID(da_pool_alloc_with(pool, 65 * MIB, &options, &block), "maximum");
    OK(da_pool_alloc_with(pool, 3000, &options, &block));
    memset(block, 7, 3000);
    OK(da_pool_resize(pool, block, 1000));
    OK(da_pool_resize(pool, block, 3 * MIB));
    FAILS(da_pool_resize(pool, block, 9 * MIB), DA_OUT_OF_MEMORY, "limit");
    INVALID(da_pool_resize(pool, block, 65 * MIB), "maximum");
    EXPECT(all_are(block, 1000, 7) && all_are((char *)block + 1000, 3 * MIB - 1000, 0));
    EXPECT(stats_of(pool).live_bytes == 3 * MIB);
    OK(da_pool_use_on(pool, block, NULL));
    OK(da_pool_free(pool, block));
    INVALID(da_pool_free(pool, block), "freed already");
    EXPECT(stats_of(pool).live_blocks == 0);
    OK(da_pool_destroy(pool));
}

static int append(void *context, const char *text, size_t len) {
    return strncat(context, text, len) != NULL;
}

static int refuse(void *calls, const char *text, size_t len) {
    (void)text, (void)len;
    ++*(int *)calls;
    return 0;
}

static void a_recording_is_written_through_a_function(void) {
    da_pool *pool = new_pool((da_pool_options){0});
    char csv[100] = "";
    void *block;
    OK(da_pool_start_recording(pool));
    OK(da_pool_alloc_with(pool, 300, NULL, &block));
    INVALID(da_pool_write_recording(pool, NULL, csv), "write");
    OK(da_pool_write_recording(pool, append, csv));
    EXPECT(!strcmp(csv, "id,lower,upper,size\n0,0,1,300\n"));
    OK(da_pool_start_recording(pool));
    int calls = 0;
    EXPECT(da_pool_write_recording(pool, refuse, &calls) != DA_OK && calls == 1);
    OK(da_pool_destroy(pool));
}

static int count_lines(void *lines, const char *text, size_t len) {
    for (size_t at = 0; at < len; at++) *(int *)lines += text[at] == '\n';
    return 1;
}

static void a_recording_that_was_cut_short_is_written_and_is_an_error(void) {
    da_pool *pool = new_pool((da_pool_options){0});
    int lines = 0;
    void *block;
    OK(da_pool_start_recording(pool));
    for (int at = 0; at <= 4000000; at++) {
        OK(da_pool_alloc(pool, 1, 0, &block));
        OK(da_pool_free(pool, block));
    }
    FAILS(da_pool_write_recording(pool, count_lines, &lines), DA_OVERFLOW, "stopped after");
    EXPECT(lines == 1 + 4000000);
    OK(da_pool_destroy(pool));
}

static void a_recording_can_start_with_what_is_live(void) {
    da_pool *pool = new_pool((da_pool_options){0});
    da_block_options growing = {.struct_size = sizeof growing, .max_size = 1000};
    void *early, *resizable, *late;
    size_t size;
    char csv[200] = "";
    OK(da_pool_alloc(pool, 300, 0, &early));
    OK(da_pool_alloc_with(pool, 50, &growing, &resizable));
    OK(da_pool_start_recording_with_live(pool));
    OK(da_pool_get_block_size(pool, early, &size));
    EXPECT(size == 300);
    OK(da_pool_get_block_size(pool, resizable, &size));
    EXPECT(size == 50);
    OK(da_pool_free(pool, early));
    INVALID(da_pool_get_block_size(pool, early, &size), "freed already");
    OK(da_pool_alloc(pool, 100, 0, &late));
    OK(da_pool_write_recording(pool, append, csv));
    // The two that were live come in either order.
    EXPECT(strstr(csv, ",2,300\n") && strstr(csv, ",4,50\n") && strstr(csv, "\n2,3,4,100\n"));
    EXPECT(stats_of(pool).live_bytes == 150);
    OK(da_pool_destroy(pool));
}

static void labels_reach_reports_and_recordings(void) {
    da_pool *pool = new_pool((da_pool_options){0});
    da_block_options options = {.struct_size = sizeof options, .label = "scores"};
    void *first, *second;
    char *text, csv[200] = "";
    INVALID(da_pool_write_recording(pool, append, csv), "not recording");
    OK(da_pool_start_recording(pool));
    OK(da_pool_alloc_with(pool, 300, &options, &first));
    OK(da_pool_alloc_with(pool, 100, NULL, &second));
    OK(da_pool_report(pool, &text));
    EXPECT(!strcmp(text, "300 bytes in 1 block: \"scores\"\n100 bytes in 1 block: no label\n"));
    OK(da_text_destroy(text));
    INVALID(da_text_destroy(text), "destroyed already");
    OK(da_pool_write_recording(pool, append, csv));
    EXPECT(strstr(csv, "id,lower,upper,size\n0 scores,0,") == csv && strstr(csv, ",100\n"));
    options.label = "\xff";
    INVALID(da_pool_alloc_with(pool, 1, &options, &first), "UTF-8");
    OK(da_pool_destroy(pool));
}

static void idle_pages_go_back(void) {
    da_pool *pool = new_pool((da_pool_options){.trim_after_ms = 10});
    void *block;
    OK(da_pool_alloc(pool, 8 * MIB, 0, &block));
    OK(da_pool_free(pool, block));
    for (int waited = 0; stats_of(pool).held_bytes > 0; waited++) {
        EXPECT(waited < 3000);
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
    }
    OK(da_pool_destroy(pool));
}

static void the_last_handle_frees_the_blocks_though_a_cache_keeps_the_pool(void) {
    da_pool *pool = new_pool((da_pool_options){.limit = 16 * MIB}), *child;
    const da_block_options growing = {.struct_size = sizeof growing, .max_size = 32 * MIB};
    da_kv_cache *cache;
    void *block;
    size_t before, blocks;
    OK(da_kv_cache_create(pool, 1, MIB / 16, NULL, &cache));
    OK(da_kv_cache_available_blocks(cache, &before));
    OK(da_pool_create_child(pool, NULL, &child));
    OK(da_pool_alloc(pool, 4 * MIB, 0, &block));
    OK(da_pool_alloc_with(child, 4 * MIB, &growing, &block));
    OK(da_pool_destroy(pool));
    OK(da_kv_cache_available_blocks(cache, &blocks));
    EXPECT(blocks == before - 8);
    OK(da_pool_destroy(child));
    OK(da_kv_cache_available_blocks(cache, &blocks));
    EXPECT(blocks == before);
    OK(da_kv_cache_destroy(cache));
}

static atomic_bool done;

static void use_every_table(da_pool *pool) {
    const da_block_options growing = {.struct_size = sizeof growing, .max_size = 4096};
    void *block;
    char *text;
    OK(da_pool_alloc(pool, 100, 0, &block));
    OK(da_pool_free(pool, block));
    OK(da_pool_alloc_with(pool, 100, &growing, &block));
    OK(da_pool_free(pool, block));
    OK(da_pool_report(pool, &text));
    OK(da_text_destroy(text));
}

static void *churn(void *pool) {
    while (!done) use_every_table(pool);
    return NULL;
}

// Spends most of its time in the registry of handles, and none in a pool.
static void *destroy_what_is_no_handle(void *pool) {
    while (!done) INVALID(da_text_destroy(pool), "not a live handle");
    return NULL;
}

static void a_child_finds_nothing_locked(void *(*other_thread)(void *)) {
    done = 0;
    da_pool *pool = new_pool((da_pool_options){0});
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, other_thread, pool) == 0);
    for (int round = 0; round < 100; round++) {
        int status;
        const pid_t child = fork();
        if (child == 0) {
            alarm(30);
            use_every_table(pool);
            OK(da_pool_trim(pool, 0));
            _exit(0);
        }
        EXPECT(waitpid(child, &status, 0) == child && status == 0);
    }
    done = 1;
    EXPECT(pthread_join(thread, NULL) == 0);
    OK(da_pool_destroy(pool));
}

static void bad_arguments_are_errors(void) {
    const da_pool_options unsized = {.limit = 1};
    da_device *device;
    da_pool *pool;
    size_t size;
    char *text;
    OK(da_parse_size("1.5 KiB", &size));
    EXPECT(size == 1536);
    INVALID(da_parse_size("-1", &size), "not a size");
    INVALID(da_parse_size(NULL, &size), "null");
    OK(da_device_open("cpu", NULL, &device));
    INVALID(da_pool_create_with(device, &unsized, &pool), "struct_size");
    OK(da_pool_create_with(device, NULL, &pool));
    INVALID(da_pool_available(pool, NULL), "null");
    INVALID(da_pool_report(pool, NULL), "null");
    INVALID(da_pool_resize(pool, NULL, 1), "no live block");
    INVALID(da_pool_set_limit(NULL, 1), "null");
    INVALID(da_pool_on_out_of_memory(NULL, shed, NULL), "null");
    INVALID(da_pool_report(NULL, &text), "null");
    INVALID(da_text_destroy(text), "null");
    INVALID(da_text_destroy((char *)pool), "not a live handle");
    INVALID(da_arena_set_limit(NULL, 1), "null");
    OK(da_pool_destroy(pool));
    OK(da_device_destroy(device));
}

// `--slow` runs the tests that would take too long under valgrind.
int main(int argc, char **argv) {
    EXPECT(da_version() == DA_VERSION);
    if (argc > 1 && !strcmp(argv[1], "--slow")) {
        a_recording_that_was_cut_short_is_written_and_is_an_error();
        idle_pages_go_back();
        a_child_finds_nothing_locked(churn);
        a_child_finds_nothing_locked(destroy_what_is_no_handle);
        return 0;
    }
    the_limit_moves();
    an_arena_has_a_movable_limit_and_zeros();
    the_hook_can_make_room();
    the_last_handle_frees_the_blocks_though_a_cache_keeps_the_pool();
    blocks_are_zeroed_and_resized_in_place();
    a_recording_can_start_with_what_is_live();
    labels_reach_reports_and_recordings();
    a_recording_is_written_through_a_function();
    bad_arguments_are_errors();
    return 0;
}
