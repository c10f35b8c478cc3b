// The library's warnings, through da_set_log_callback.
#include <pthread.h>

#include "expect.h"

enum { MIB = 1 << 20, THREADS = 4, REFUSALS = 50 };

typedef struct {
    pthread_mutex_t lock;
    int count;
    char last[400];
} Heard;

static void hear(void *context, da_log_level level, const char *message) {
    Heard *heard = context;
    EXPECT(level == DA_LOG_WARNING);
    pthread_mutex_lock(&heard->lock);
    heard->count++;
    snprintf(heard->last, sizeof heard->last, "%s", message);
    pthread_mutex_unlock(&heard->lock);
}

static da_pool *new_pool(size_t capacity, size_t limit) {
    const da_device_options options = {.struct_size = sizeof options, .capacity = capacity};
    da_device *device;
    da_pool *pool;
    OK(da_device_open("cpu", &options, &device));
    OK(da_pool_create(device, limit, &pool));
    OK(da_device_destroy(device));
    return pool;
}

static void ask_too_much(da_pool *pool) {
    void *block;
    EXPECT(da_pool_alloc(pool, 2 * MIB, 0, &block) == DA_OUT_OF_MEMORY);
}

static void a_warning_comes_with_its_cause_until_the_callback_is_removed(void) {
    Heard heard = {.lock = PTHREAD_MUTEX_INITIALIZER};
    da_pool *pool = new_pool(64 * MIB, MIB);
    void *block;
    // Nobody hears this one, and that does not silence the next from the same place.
    ask_too_much(pool);
    OK(da_set_log_callback(hear, &heard));
    OK(da_pool_alloc(pool, MIB, 0, &block));
    OK(da_pool_free(pool, block));
    OK(da_pool_trim(pool, 0));
    EXPECT(heard.count == 0);

    ask_too_much(pool);
    EXPECT(heard.count == 1 && strstr(heard.last, "pool allocation failed: ") == heard.last);
    EXPECT(strstr(heard.last, da_last_error()));
    OK(da_pool_set_limit(pool, 128 * MIB));
    EXPECT(heard.count == 2 && strstr(heard.last, "the limit cannot be reached"));
    EXPECT(strstr(heard.last, "; capacity=67108864"));

    OK(da_set_log_callback(NULL, NULL));
    OK(da_pool_set_limit(pool, MIB));
    ask_too_much(pool);
    EXPECT(heard.count == 2);
    OK(da_pool_destroy(pool));
}

static void *keep_asking(void *pool) {
    for (int at = 0; at < REFUSALS; at++) ask_too_much(pool);
    return NULL;
}

static void no_thread_loses_a_warning_while_the_callback_is_replaced(void) {
    Heard heard[2] = {{.lock = PTHREAD_MUTEX_INITIALIZER}, {.lock = PTHREAD_MUTEX_INITIALIZER}};
    da_pool *pool = new_pool(64 * MIB, MIB);
    pthread_t threads[THREADS];
    OK(da_set_log_callback(hear, &heard[0]));
    for (int at = 0; at < THREADS; at++) {
        EXPECT(pthread_create(&threads[at], NULL, keep_asking, pool) == 0);
    }
    for (int at = 0; at < 100; at++) OK(da_set_log_callback(hear, &heard[at % 2]));
    for (int at = 0; at < THREADS; at++) EXPECT(pthread_join(threads[at], NULL) == 0);
    EXPECT(heard[0].count + heard[1].count == THREADS * REFUSALS);
    OK(da_set_log_callback(NULL, NULL));
    OK(da_pool_destroy(pool));
}

int main(void) {
    a_warning_comes_with_its_cause_until_the_callback_is_removed();
    no_thread_loses_a_warning_while_the_callback_is_replaced();
    return 0;
}
