// Checksums of weights, at the speed of memory. _checksum.py calls this without the GIL.
//
// The step is that of XXH3: add a word, and the product of its halves after a key has been mixed
// in. The key goes by the position, so a value that moves changes the sum.
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

// One core reads memory faster at several places at once than at one.
enum { STREAMS = 4, MOST_THREADS = 32 };
static const uint64_t ODD = 0x9e3779b97f4a7c15;

typedef struct {
    const char *start;
    size_t size;
    uint64_t sum;
} Span;

static inline uint64_t product_of_halves(uint64_t word) {
    return (uint64_t)(uint32_t)word * (uint32_t)(word >> 32);
}

// With the counter itself as the key, ones at the places 1 and 4 would add up as those at 2 and 3.
static inline uint64_t key_of(uint64_t counter) {
    const uint64_t product = product_of_halves(counter);
    return counter ^ product ^ product >> 32;
}

static inline uint64_t step(const char *place, uint64_t key) {
    uint64_t word;
    memcpy(&word, place, sizeof word);
    return word + product_of_halves(word ^ key);
}

// The compiler vectorises the first loop, at whatever width the processor has.
#if defined(__x86_64__) && defined(__GLIBC__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static uint64_t checksum(const char *start, size_t size) {
    uint64_t sums[STREAMS] = {0}, rest[STREAMS] = {0}, counter = ODD;
    const size_t words = size / sizeof rest;
    for (size_t at = 0; at < words; at++, counter += ODD) {
        const uint64_t key = key_of(counter);
        for (int stream = 0; stream < STREAMS; stream++) {
            sums[stream] += step(start + 8 * (stream * words + at), key);
        }
    }
    memcpy(rest, start + words * sizeof rest, size % sizeof rest);
    const uint64_t key = key_of(counter);
    uint64_t sum = size;
    for (int stream = 0; stream < STREAMS; stream++) {
        sum = (sum ^ sum >> 29) * ODD + sums[stream] + step((const char *)&rest[stream], key);
    }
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
