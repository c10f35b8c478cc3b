// Answers an allocator in the middle of an operator. _interpreter.py is the other side.
//
// The operator may have a lock that another thread waits for with the GIL held, as `multinomial` has
// the generator's while `manual_seed` waits. And on the main thread, any Python code can be the one
// to get a KeyboardInterrupt, which cannot pass through the engine. So an operator's thread runs no
// Python here: it reads the `with` blocks without the GIL, and has a helper thread do the rest.
#define _GNU_SOURCE
#include "device_arena/cpp/interpreter.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// Of Python's stable ABI, but for PyGILState_Check.
void *PyGILState_GetThisThreadState(void), *PyEval_SaveThread(void);
int PyGILState_Check(void), PyGILState_Ensure(void);
void PyGILState_Release(int), PyEval_RestoreThread(void *), Py_IncRef(void *), Py_DecRef(void *);

// A pool that an engine has been given.
typedef struct Given {
    const da_pool *pool;
    size_t stack_frames;
    const struct Given *earlier;
} Given;

// A `with` block, or a call under `wrap`. It has a label, or else it makes its pool serve.
typedef struct Scope {
    const Given *_Atomic const *family;
    const da_pool *pool;
    const char *label, *path;
    atomic_bool has_ended;
    const struct Scope *outer;
} Scope;

typedef int (*Visit)(void *object, void *state);
typedef int (*Traverse)(void *object, Visit visit, void *state);

// What a helper thread is to do, for the operator on `thread`.
typedef struct {
    pthread_t thread;
    void *context;
    const da_pool *pool;
    size_t size;
    const char *text;
} Question;

typedef const void *(*Answer)(const Question *);

// _interpreter.py fills this in.
struct {
    // False from when the interpreter starts to exit.
    atomic_bool is_running;
    atomic_bool has_scopes;
    // Where a thread's state has its context, an object its type, and `bytes` its contents.
    size_t context_offset, type_offset, contents_offset;
    // The `bytes` that have the address of a context's innermost Scope.
    const void *link_type;
    // The immutable tree in which a context keeps its variables.
    const void *tree_types[4];
    Traverse traverse_tree[4], traverse_context;
    Answer make_room, describe_stack;
    // The pools that record stacks.
    const Given *_Atomic with_stacks;
} interpreter;

// Null on a thread that Python does not know, such as an operator's worker.
static const char *python_thread(void) {
    return interpreter.is_running ? PyGILState_GetThisThreadState() : NULL;
}

static void *context_of(const char *thread) {
    return interpreter.has_scopes ? *(void *const *)(thread + interpreter.context_offset) : NULL;
}

// Only its own thread changes a context, and `tp_traverse` touches no reference count.
static int find_scope(void *object, void *found) {
    const void *type = *(void **)((char *)object + interpreter.type_offset);
    if (type == interpreter.link_type) {
        memcpy(found, (char *)object + interpreter.contents_offset, sizeof(Scope *));
        return 1;
    }
    for (int at = 0; at < 4; at++) {
        if (type != interpreter.tree_types[at]) continue;
        return interpreter.traverse_tree[at](object, find_scope, found);
    }
    return 0;
}

// The helper thread.

typedef struct {
    // Null if the helper is only to show that the GIL can be had.
    Answer work;
    Question question;
    const void *answer;
    sem_t done;
    atomic_int owners;
    bool is_abandoned;
    // Held while the helper takes its reference to the context.
    pthread_mutex_t taking;
    char text[];
} Job;

static __thread bool is_helper;

static void release(Job *job) {
    if (job && --job->owners == 0) free(job);
}

static void *help(void *shared) {
    Job *job = shared;
    is_helper = true;
    const int gil = PyGILState_Ensure();
    pthread_mutex_lock(&job->taking);
    const bool is_wanted = job->work && !job->is_abandoned;
    if (is_wanted) Py_IncRef(job->question.context);
    pthread_mutex_unlock(&job->taking);
    if (is_wanted) {
        job->answer = job->work(&job->question);
        Py_DecRef(job->question.context);
    }
    PyGILState_Release(gil);
    sem_post(&job->done);
    release(job);
    return NULL;
}

// Null if the system has no memory or no thread for it.
static Job *start(Answer work, Question question) {
    const size_t length = question.text ? strlen(question.text) + 1 : 0;
    Job *job = malloc(sizeof *job + length);
    if (!job) return NULL;
    *job = (Job){work, question, .owners = 2, .taking = PTHREAD_MUTEX_INITIALIZER};
    if (length) job->question.text = memcpy(job->text, question.text, length);
    sem_init(&job->done, 0, 0);
    // Signals are for the program's own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const bool has_started = pthread_create(&thread, NULL, help, job) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!has_started) return free(job), NULL;
    pthread_detach(thread);
    return job;
}

enum { TICK_NS = 100 * 1000 * 1000, MOST_BUSY_TICKS = 50 };

static bool ends_within_a_tick(Job *job) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_sec += (end.tv_nsec + TICK_NS) / 1000000000;
    end.tv_nsec = (end.tv_nsec + TICK_NS) % 1000000000;
    while (sem_timedwait(&job->done, &end) != 0) {
        if (errno != EINTR) return false;
    }
    return true;
}

static long long cpu_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// Waits for as long as the GIL changes hands, which a second helper finds out. If it does not, and
// the process is idle, then whoever has it is waiting for this thread.
static bool ends(Job *job) {
    Job *scout = NULL;
    bool has_ended = ends_within_a_tick(job);
    for (int stuck = 0; !has_ended && stuck < MOST_BUSY_TICKS; stuck++) {
        if (!scout) scout = start(NULL, (Question){0});
        const long long before = cpu_time();
        has_ended = ends_within_a_tick(job);
        if (scout && sem_trywait(&scout->done) == 0) {
            release(scout);
            scout = NULL, stuck = 0;
        } else if (cpu_time() - before < TICK_NS / 50) {
            break;
        }
    }
    release(scout);
    return has_ended;
}

static void hang(void *unused) {
    (void)unused;
    for (;;) pause();
}

// Once Python is exiting, its older versions end a thread that wants the GIL with `pthread_exit`,
// which must not unwind the library's frames. So the thread hangs, as it does in the later ones.
static void take_gil(void *saved) {
    pthread_cleanup_push(hang, NULL);
    PyEval_RestoreThread(saved);
    pthread_cleanup_pop(0);
}

// Null if there is no answer to be had.
static const void *ask(Answer work, const da_pool *pool, size_t size, const char *text) {
    // A worker must not wait: the thread that waits for it may be holding the GIL.
    const char *thread = python_thread();
    if (!thread || is_helper) return NULL;
    Job *job = start(work, (Question){pthread_self(), context_of(thread), pool, size, text});
    if (!job) return NULL;
    void *saved = PyGILState_Check() ? PyEval_SaveThread() : NULL;
    const void *answer = ends(job) ? job->answer : NULL;
    pthread_mutex_lock(&job->taking);
    job->is_abandoned = true;
    pthread_mutex_unlock(&job->taking);
    release(job);
    if (saved) take_gil(saved);
    return answer;
}

// What the allocators call.

static const Given *find(const Given *given, const da_pool *pool) {
    while (given && given->pool != pool) given = given->earlier;
    return given;
}

Route current_route(const da_pool *pool) {
    const char *thread = python_thread();
    void *context = thread ? context_of(thread) : NULL;
    const Scope *scope = NULL;
    if (context) interpreter.traverse_context(context, find_scope, &scope);
    Route route = {NULL, NULL, "/"};
    for (; scope; scope = scope->outer) {
        if (scope->has_ended || !find(*scope->family, pool)) continue;
        if (!route.label) route.label = scope->label;
        if (!route.pool && !scope->label) route.pool = scope->pool, route.path = scope->path;
    }
    if (!route.pool) route.pool = pool;
    const Given *given = find(interpreter.with_stacks, pool);
    const char *stack =
        given ? ask(interpreter.describe_stack, pool, given->stack_frames, route.label) : NULL;
    if (stack) route.label = stack;
    return route;
}

// A pool's da_out_of_memory_hook.
int before_refusal(void *pool, size_t requested, const char *message) {
    return ask(interpreter.make_room, pool, requested, message) != NULL;
}
