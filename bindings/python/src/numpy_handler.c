// A pool as NumPy's allocator (NEP 49). numpy.py calls the exported functions with the GIL held.
//
// Nothing here is ever destroyed, since arrays are still being freed while the process exits.
#include <stdlib.h>
#include <string.h>

#include "device_arena/cpp/interpreter.h"

// NumPy's PyDataMem_Handler, version 1.
typedef struct {
    char name[127];
    uint8_t version;
    void *context;
    void *(*malloc)(void *context, size_t size);
    void *(*calloc)(void *context, size_t count, size_t size);
    void *(*realloc)(void *context, void *block, size_t size);
    void (*free)(void *context, void *block, size_t size);
} Handler;

// A pool that NumPy has been given. Entries are only added, so readers need no lock.
typedef struct Entry {
    const da_pool *pool;
    void *start;
    size_t size;
    const struct Entry *earlier;
} Entry;

static const Entry *_Atomic latest;
// Null while NumPy's own handler serves.
static const Entry *_Atomic current;
static const Handler *former;

static bool holds(const Entry *entry, const void *block) {
    return (uintptr_t)block - (uintptr_t)entry->start < entry->size;
}

static const Entry *owner_of(const void *block) {
    const Entry *entry = latest;
    while (entry && !holds(entry, block)) entry = entry->earlier;
    return entry;
}

static void *serve(const Entry *entry, size_t size, bool zeroed) {
    const Route route = current_route(entry->pool);
    const da_block_options options = {sizeof options, .label = route.label, .zeroed = zeroed};
    void *block;
    da_pool_alloc_with(route.pool, size, &options, &block);
    return block;
}

static void *allocate(void *context, size_t size) {
    const Entry *entry = current;
    return entry ? serve(entry, size, false) : former->malloc(context, size);
}

static void *allocate_zeroed(void *context, size_t count, size_t size) {
    const Entry *entry = current;
    if (!entry) return former->calloc(context, count, size);
    return __builtin_mul_overflow(count, size, &size) ? NULL : serve(entry, size, true);
}

static void free_block(void *context, void *block, size_t size) {
    const Entry *owner = owner_of(block), *entry = current;
    if (!owner) {
        former->free(context, block, size);
        return;
    }
    da_pool_free(owner->pool, block);
    // A pool that has been replaced has no use for free pages.
    if (!entry || !holds(entry, block)) da_pool_trim(owner->pool, 0);
}

// NumPy does not say how long the block was. One that its own handler made stays with that.
static void *reallocate(void *context, void *block, size_t size) {
    if (!block) return allocate(context, size);
    const Entry *owner = owner_of(block);
    if (!owner) return former->realloc(context, block, size);
    size_t old_size;
    if (da_pool_get_block_size(owner->pool, block, &old_size) != DA_OK) return NULL;
    void *moved = allocate(context, size);
    if (!moved) return NULL;
    memcpy(moved, block, old_size < size ? old_size : size);
    free_block(context, block, old_size);
    return moved;
}

// Gives the handler that takes the place of NumPy's `own`, or null if there is no memory.
const Handler *use_pool(const da_pool *pool, const Handler *own) {
    static Handler handler = {"device_arena", 1,          NULL, allocate, allocate_zeroed,
                              reallocate,     free_block};
    if (!former) former = own, handler.context = own->context;
    const Entry *known = latest;
    while (known && known->pool != pool) known = known->earlier;
    if (!known) {
        Entry *entry = malloc(sizeof *entry);
        if (!entry) return NULL;
        *entry = (Entry){.pool = pool, .earlier = latest};
        da_pool_get_addresses(pool, &entry->start, &entry->size);
        latest = known = entry;
    }
    current = known;
    return &handler;
}

void stop_using(void) { current = NULL; }
