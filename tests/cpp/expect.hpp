// What the tests of the C++ header share.
#pragma once

#include <algorithm>
#include <cstring>

#include <device_arena.hpp>

#include "../c/expect.h"

namespace da = device_arena;

constexpr std::size_t MIB = std::size_t{1} << 20;

// The Error that `work` throws, or one of DA_OK.
inline da::Error thrown_by(const std::function<void()> &work) {
    try {
        work();
    } catch (const da::Error &error) {
        return error;
    }
    return {DA_OK, ""};
}

inline bool is(const da::Error &error, da_status status, const char *word) {
    return error.status() == status && std::strstr(error.what(), word) != nullptr;
}

#define THROWN(expression) thrown_by([&] { static_cast<void>(expression); })
#define THROWS(expression, status, word) EXPECT(is(THROWN(expression), status, word))
#define MISUSE(expression, word) THROWS(expression, DA_INVALID_INPUT, word)

inline bool all_are(const void *start, std::size_t size, unsigned char value) {
    const auto *bytes = static_cast<const unsigned char *>(start);
    return bytes[0] == value && std::memcmp(bytes, bytes + 1, size - 1) == 0;
}

inline da::Arena new_arena(std::size_t limit = 0) { return da::Arena(da::Device("cpu"), limit); }
inline da::Pool new_pool(std::size_t limit = 0) { return da::Pool(da::Device("cpu"), limit); }

inline da::ChildOptions reserving(std::size_t bytes) {
    da::ChildOptions options;
    options.reserve = bytes;
    return options;
}
