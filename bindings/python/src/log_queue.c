// Takes the library's warnings to Python. _logging.py is the other side.
//
// The thread that warns must not wait for the GIL: it may be an operator's worker, and the thread that
// waits for that may be holding the GIL. So it only queues the text. A courier thread, which lives
// while the queue has something, takes the GIL and logs it.
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device_arena.h"

enum { MOST_QUEUED = 1024 };

typedef struct {
    da_log_level level;
    char *text;
} Message;

// It takes the GIL.
static void (*deliver)(da_log_level level, const char *text);

// This guards the rest. Nobody has it while calling Python.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t courier_left = PTHREAD_COND_INITIALIZER;
static Message ring[MOST_QUEUED];
static size_t first, queued, dropped;
static bool is_open, has_courier;

static Message take_first(void) {
    const Message message = ring[first];
    first = (first + 1) % MOST_QUEUED;
    queued--;
    return message;
}

// The caller has the lock, and has it again afterwards.
static void deliver_all(void) {
    while (queued > 0 || dropped > 0) {
        char note[80];
        Message message = {DA_LOG_WARNING, NULL};
        if (queued > 0) {
            message = take_first();
        } else {
            snprintf(note, sizeof note, "%zu more warnings came too fast to be logged", dropped);
            dropped = 0;
        }
        pthread_mutex_unlock(&lock);
        deliver(message.level, message.text ? message.text : note);
        free(message.text);
        pthread_mutex_lock(&lock);
    }
}

static void *run_courier(void *unused) {
    pthread_mutex_lock(&lock);
    deliver_all();
    has_courier = false;
    pthread_cond_broadcast(&courier_left);
    pthread_mutex_unlock(&lock);
    return unused;
}

// If this fails, the next warning tries again. The thread takes none of the program's signals.
static bool start_courier(void) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const bool has_started = pthread_create(&thread, NULL, run_courier, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (has_started) pthread_detach(thread);
    return has_started;
}

static void enqueue(void *unused, da_log_level level, const char *text) {
    (void)unused;
    pthread_mutex_lock(&lock);
    if (is_open) {
        char *copy = queued < MOST_QUEUED ? strdup(text) : NULL;
        if (copy) {
            ring[(first + queued++) % MOST_QUEUED] = (Message){level, copy};
        } else {
            dropped++;
        }
        if (!has_courier) has_courier = start_courier();
    }
    pthread_mutex_unlock(&lock);
}

static void before_fork(void) { pthread_mutex_lock(&lock); }

static void after_fork_in_parent(void) { pthread_mutex_unlock(&lock); }

// The child has no courier, and what is queued is the parent's to log.
static void after_fork_in_child(void) {
    while (queued > 0) free(take_first().text);
    dropped = 0;
    has_courier = false;
    pthread_cond_init(&courier_left, NULL);
    pthread_mutex_unlock(&lock);
}

da_status start_logging(void (*to_python)(da_log_level level, const char *text)) {
    pthread_mutex_lock(&lock);
    const bool is_first = !deliver;
    if (is_first) deliver = to_python;
    is_open = true;
    pthread_mutex_unlock(&lock);
    // A second set of handlers would take the lock twice.
    if (is_first) pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    return da_set_log_callback(enqueue, NULL);
}

// Logs what is queued. Python is not called afterwards. The caller does not have the GIL.
void stop_logging(void) {
    pthread_mutex_lock(&lock);
    is_open = false;
    while (has_courier) pthread_cond_wait(&courier_left, &lock);
    deliver_all();
    pthread_mutex_unlock(&lock);
}
