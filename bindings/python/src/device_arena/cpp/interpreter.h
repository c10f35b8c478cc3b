// What an engine's allocator asks of Python: which child pool and label apply. This is C, and needs
// no header of Python's. interpreter.c has the answers.
#pragma once

#include <stdbool.h>

#include "device_arena.h"

// Where a block goes. Python keeps the pool and the label alive until the thread runs Python again.
typedef struct {
    const da_pool *pool;
    const char *label;
    // A number for each child from the root down to the block's, as in "/3/17/".
    const char *path;
} Route;

// The route of this thread's next block, for an engine that was `given` that pool. It does not take
// the GIL.
typedef Route (*FindRoute)(const da_pool *given);

#ifdef __cplusplus
static FindRoute current_route;

extern "C" __attribute__((visibility("default"))) void use_interpreter(FindRoute find) {
    current_route = find;
}
#else
Route current_route(const da_pool *given);
#endif
