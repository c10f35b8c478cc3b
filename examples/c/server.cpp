// A server's memory in C++: requests are admitted under one limit, and share their prompts' prefixes.
#include <cstring>
#include <iostream>
#include <numeric>

#include <device_arena.hpp>

namespace da = device_arena;

constexpr std::size_t MIB = std::size_t{1} << 20;
constexpr std::size_t PLANES = 8;
constexpr std::size_t TOKEN_BYTES = 512;

static void serve(const da::KvCache &cache, const std::vector<std::uint32_t> &prompt) {
    da::AdmitOptions options;
    options.reserve = 8 * MIB; // for activations
    auto [request, sequence] = cache.admit(prompt, prompt.size(), options);
    const std::size_t cached = sequence.size();
    sequence.grow(prompt.size() - cached);

    // Standard containers, under the request's reservation. A model would run here.
    da::PoolResource memory(request);
    const std::pmr::vector<float> keys((prompt.size() - cached) * TOKEN_BYTES / 4, 1, &memory);
    for (std::size_t at = cached; at < prompt.size(); at++) {
        std::memcpy(sequence.token_mut(0, at), &keys[(at - cached) * TOKEN_BYTES / 4], TOKEN_BYTES);
    }
    sequence.publish(prompt);
    std::cout << prompt.size() << " tokens, of which " << cached << " were cached\n";
}

int main() try {
    const da::Pool pool(da::Device("cpu"), 64 * MIB);
    const da::KvCache cache(pool, PLANES, TOKEN_BYTES);
    for (const std::size_t tokens : {1000, 100000, 1200}) {
        std::vector<std::uint32_t> prompt(tokens);
        std::iota(prompt.begin(), prompt.end(), 0);
        try {
            serve(cache, prompt);
        } catch (const da::Error &error) {
            if (error.status() != DA_OUT_OF_MEMORY) throw;
            std::cout << (error.is_temporary() ? "not now: " : "never: ") << error.what() << '\n';
        }
    }
    return 0;
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
