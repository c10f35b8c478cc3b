#ifndef SHIM_H
#define SHIM_H

#include <stddef.h>

// What CUDAPluggableAllocator takes. `stream` is a cudaStream_t.
//
// As PyTorch's only allocator, pass shim_alloc. PyTorch would take a null result for an address
// there, so a request that is refused ends the process with the cause.
void *shim_alloc(size_t size, int gpu, void *stream);
// For a torch.cuda.MemPool, pass shim_alloc_or_null. There a null result means out of memory, and
// PyTorch raises torch.OutOfMemoryError.
void *shim_alloc_or_null(size_t size, int gpu, void *stream);
void shim_free(void *block, size_t size, int gpu, void *stream);

// For set_record_stream_fn, which the only allocator needs and a MemPool does not. After
// Tensor.record_stream, the memory is not reused until `stream` too has passed its free.
// `stream` is of the tensor's own GPU.
void shim_record_stream(void *block, void *stream);

// The most memory that the GPU's pool has held.
size_t shim_held_peak(int gpu);

#endif
