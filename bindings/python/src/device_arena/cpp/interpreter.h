// What an engine's allocator asks of Python: which child pool and label apply, and what to do before
// a refusal. This is C, and needs no header of Python's. _interpreter.py is the other side.
#pragma once

#include <stdbool.h>

#include "device_arena.h"

#ifdef __cplusplus
extern "C" {
#endif

// Null on a thread that Python does not know, such as an operator's worker. It needs no GIL.
void *PyGILState_GetThisThreadState(void);

// Where a block goes. Python keeps the pool and the label alive for as long as the route applies.
typedef struct {
    const da_pool *pool;
    const char *label;
    // Whether the label has the Python stack, and so is good for one block only.
    bool has_stack;
} Route;

// Three fields of a PyThreadState, which only its own thread writes. `switches` grows whenever the
// thread changes its `contextvars` context, as it does between asyncio tasks.
typedef struct {
    void *context;
    uint64_t switches, thread;
} ContextFields;

// Both functions take the GIL.
typedef struct {
    // False from when the interpreter starts to exit.
    bool is_running;
    // False until the first `with` block, or the first pool that records stacks.
    bool has_routes;
    size_t context_offset;
    void (*find_route)(const da_pool *given, Route *route);
    da_out_of_memory_hook make_room;
} Interpreter;

static const Interpreter *interpreter;

__attribute__((visibility("default"))) void use_interpreter(const Interpreter *it) {
    interpreter = it;
}

// Null if this thread must not take the GIL. A worker must not: the thread that waits for it may
// be holding the GIL.
static inline const char *python_thread(void) {
    if (!__atomic_load_n(&interpreter->is_running, __ATOMIC_RELAXED)) return NULL;
    return (const char *)PyGILState_GetThisThreadState();
}

// The route of this thread's next block, for an engine that was `given` that pool. Operators run
// without the GIL, so Python is asked only once after each switch of context.
static inline Route current_route(const da_pool *given) {
    static __thread struct {
        const da_pool *given;
        ContextFields fields;
        Route route;
    } last;

    Route route = {given, NULL, false};
    const bool has_routes = __atomic_load_n(&interpreter->has_routes, __ATOMIC_ACQUIRE);
    const char *thread = has_routes ? python_thread() : NULL;
    if (!thread) return route;
    const ContextFields now = *(const ContextFields *)(thread + interpreter->context_offset);
    const bool is_same = now.switches == last.fields.switches && now.thread == last.fields.thread;
    if (is_same && given == last.given && !last.route.has_stack) return last.route;
    interpreter->find_route(given, &route);
    last.given = given, last.fields = now, last.route = route;
    return route;
}

// A pool's da_out_of_memory_hook.
__attribute__((visibility("default"))) int before_refusal(void *pool, size_t requested,
                                                          const char *message) {
    return python_thread() && interpreter->make_room(pool, requested, message);
}

#ifdef __cplusplus
}
#endif
