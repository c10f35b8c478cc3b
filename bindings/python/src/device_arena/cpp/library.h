// What both allocators for PyTorch need of the C library.
//
// Nothing in either is ever destroyed, since tensors are still being freed while the process exits.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include "device_arena.h"
#include "interpreter.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// The library is not linked, so that a cached allocator serves whichever copy Python has loaded.
inline void *library;

EXPORT void use_library(void *handle) { library = handle; }

// Names one of its functions: DA(da_pool_free)(pool, block).
#define DA(function)                                                        \
    ([] {                                                                   \
        static void *const found = dlsym(library, #function);               \
        return reinterpret_cast<decltype(&function)>(found);                \
    }())

inline bool is_refusal(da_status status) {
    return status == DA_OUT_OF_MEMORY || status == DA_OVERFLOW;
}

inline void check(da_status status) { TORCH_CHECK(status == DA_OK, DA(da_last_error)()); }

// accelerate knows a refusal by the words " out of memory.", and then tries a smaller batch.
[[noreturn]] inline void refuse(const char *device, const std::string &cause) {
    C10_THROW_ERROR(OutOfMemoryError, c10::str(device, " out of memory. ", cause));
}

// The addresses of a pool and of all its children.
class Addresses {
  public:
    explicit Addresses(const da_pool *pool) {
        check(DA(da_pool_get_addresses)(pool, &start, &size));
    }

    const void *first() const { return start; }

    bool contain(const void *block) const {
        return reinterpret_cast<uintptr_t>(block) - reinterpret_cast<uintptr_t>(start) < size;
    }

  private:
    void *start;
    size_t size;
};
