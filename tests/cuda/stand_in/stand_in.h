/* Controls the CUDA stand-in. It starts as after stand_in_reset(). */
#ifndef STAND_IN_H
#define STAND_IN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Forgets every object, count and option. */
void stand_in_reset(void);

/* Makes "peak bytes" start again from the bytes in use. */
void stand_in_reset_peak(void);

/* "gpus" (2), "memory" (16 GiB on each), "addresses" (16 TiB in all), "granularity" (2 MiB),
 * "virtual memory" (1), "sharing" (1: peer access, export and RDMA), "integrated" (0),
 * "careful mapping" (1: whether mapping memory during a capture needs the relaxed mode), or "stub"
 * (0: whether to pose as the toolkit's stub library). */
void stand_in_set(const char *option, size_t value);

/* Makes the nth call from now fail with `code`, once. Only calls of `function` count, unless it is
 * NULL. An nth of 0 cancels. */
void stand_in_fail(const char *function, uint64_t nth, uint32_t code);

/* "calls", the calls of one function such as "cuMemMap", the GPU memory in use ("bytes",
 * "peak bytes", "exportable bytes" and "rdma bytes"), the "streams" that have been made and not
 * destroyed, or the pieces of work that have not run ("queued"). */
size_t stand_in_count(const char *what);

/* Text that is empty if there is nothing to tell, and valid until the next report:
 *   "leaks"   runs all queued work, and lists what has not been freed
 *   "misuse"  lists the breaches of the driver's rules since it was last asked
 *   "races"   lists the accesses to the same memory that nothing ordered, likewise
 *   "failed"  names the function that stand_in_fail hit */
const char *stand_in_report(const char *what);

#ifdef __cplusplus
}
#endif

#endif
