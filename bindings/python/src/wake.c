// Tells Python that a request which waits for room can try again. _waiting.py is the other side.
//
// The thread that has freed the memory must not wait for the GIL, so it only writes to a pipe.
#include <errno.h>
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

typedef struct {
    // Negative until the request has been refused once.
    _Atomic int32_t pipe;
    uint32_t number;
} Address;

void device_arena_wake(void *context) {
    Address *address = context;
    const int pipe = atomic_load(&address->pipe), before = errno;
    // The pipe does not block. If it is full, its reader wakes every request.
    while (pipe >= 0 && write(pipe, &address->number, sizeof address->number) < 0 && errno == EINTR) {}
    errno = before;
}
