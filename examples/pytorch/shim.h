#ifndef SHIM_H
#define SHIM_H

#include <stddef.h>

// The two functions that CUDAPluggableAllocator takes. `stream` is a cudaStream_t.
void *shim_alloc(size_t size, int gpu, void *stream);
void shim_free(void *block, size_t size, int gpu, void *stream);

// The most memory that the GPU's pool has held.
size_t shim_held_peak(int gpu);

#endif
