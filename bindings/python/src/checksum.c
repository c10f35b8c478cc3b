// Checksums of weights, at the speed of memory. _checksum.py calls this without the GIL.
//
// The step is that of XXH3: eight lanes each add a word, and the product of its halves after a key
// has been mixed in. The keys advance with the position, so a value that moves changes the sum.
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum { LANES = 8, MOST_THREADS = 32 };
static const uint64_t ODD = 0x9e3779b97f4a7c15;

typedef uint64_t Lanes __attribute__((vector_size(8 * LANES)));

typedef struct {
    const char *start;
    size_t size;
    uint64_t sum;
} Span;

#if defined(__x86_64__) && defined(__GLIBC__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static uint64_t checksum(const char *start, size_t size) {
    Lanes sums = {0}, keys = (Lanes){1, 2, 3, 4, 5, 6, 7, 8} * ODD;
    for (size_t at = 0; at < size; at += sizeof sums) {
        Lanes words;
        if (size - at >= sizeof words) {
            __builtin_prefetch(start + at + 8192, 0, 2);
            memcpy(&words, start + at, sizeof words);
        } else {
            Lanes last = {0};
            memcpy(&last, start + at, size - at);
            words = last;
        }
        const Lanes mixed = words ^ keys;
        sums += words + (mixed & 0xffffffff) * (mixed >> 32);
        keys += LANES * ODD;
    }
    uint64_t sum = size;
    for (int lane = 0; lane < LANES; lane++) sum = (sum ^ sum >> 29) * ODD + sums[lane];
    return sum;
}

typedef struct {
    Span *spans;
    size_t count;
    atomic_size_t next;
} Work;

static void *take_spans(void *shared) {
    Work *work = shared;
    for (size_t at; (at = work->next++) < work->count;) {
        work->spans[at].sum = checksum(work->spans[at].start, work->spans[at].size);
    }
    return NULL;
}

// Sets the `sum` of each span, on up to so many threads.
void checksum_spans(Span *spans, size_t count, int threads) {
    Work work = {spans, count, 0};
    pthread_t others[MOST_THREADS];
    int started = 0;
    while (started + 1 < threads && started < MOST_THREADS) {
        if (pthread_create(&others[started], NULL, take_spans, &work) != 0) break;
        started++;
    }
    take_spans(&work);
    while (started > 0) pthread_join(others[--started], NULL);
}
