#include <device_arena.hpp>

int main() {
    device_arena::Device device("cpu");            // move-only owners; a failure throws device_arena::Error
    device.reserve(64 << 20);
    void *base = device.data();
    device.reserve(128 << 20);
    if (device.data() != base || device.size() != 128 << 20) return 1;

    device_arena::Arena arena(std::move(device));
    if (arena.alloc(1000) != base) return 1;
    arena.reset();

    device_arena::Pool pool(device_arena::Device("cpu"), 1 << 20);
    for (int round = 0; round < 9; round++) auto block = pool.alloc(1 << 19);   // frees itself
    try { auto block = pool.alloc(2 << 20); } catch (const device_arena::Error &) { return 0; }
    return 1;
}
