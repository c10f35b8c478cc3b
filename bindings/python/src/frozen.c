// Finds the objects that `gc.freeze` has hidden from `gc.get_objects`. _garbage.py calls this with
// the GIL held.
//
// The collector links each generation in a ring, by a header of two words before each object. That
// is so from Python 3.8 to 3.14, other than in the builds without a GIL.
#include <stdint.h>
#include <stdlib.h>

// Of Python's stable ABI.
int PyList_Append(void *, void *);

typedef struct {
    // The lowest bits are flags.
    uintptr_t next, previous;
} Header;

static int compare(const void *one, const void *other) {
    const uintptr_t left = *(const uintptr_t *)one, right = *(const uintptr_t *)other;
    return (left > right) - (left < right);
}

// Appends to `found` the objects in the ring of `member` whose type is among the sorted `types`.
//
// The ring's own head has no object behind it, but more of the collector's state, and so no type.
int find_in_ring(void *member, size_t type_offset, const uintptr_t *types, size_t count, void *found) {
    Header *const first = (Header *)member - 1, *header = first;
    do {
        char *object = (char *)(header + 1);
        const int is_wanted = bsearch(object + type_offset, types, count, sizeof *types, compare) != 0;
        if (is_wanted && PyList_Append(found, object) != 0) return -1;
        header = (Header *)(header->next & ~(uintptr_t)3);
    } while (header != first);
    return 0;
}
