// A std::pmr::memory_resource over an arena, so that standard containers use it. C++17.
#include <cstdint>
#include <iostream>
#include <memory>
#include <memory_resource>
#include <new>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "device_arena.h"

class ArenaResource final : public std::pmr::memory_resource {
  public:
    explicit ArenaResource(std::size_t limit) {
        da_device *device;
        check(da_device_open("cpu", nullptr, &device));
        const std::unique_ptr<da_device, decltype(&da_device_destroy)> handle(device,
                                                                              da_device_destroy);
        check(da_arena_create(device, limit, &arena_));
    }
    ArenaResource(const ArenaResource &) = delete;
    ArenaResource &operator=(const ArenaResource &) = delete;
    ~ArenaResource() override { da_arena_destroy(arena_); }

    // Frees everything. No container may still use the resource.
    void reset() { check(da_arena_reset(arena_)); }

  private:
    static void check(da_status status) {
        if (status == DA_OUT_OF_MEMORY) throw std::bad_alloc();
        if (status != DA_OK) throw std::runtime_error(da_last_error());
    }

    void *do_allocate(std::size_t bytes, std::size_t alignment) override {
        void *block;
        check(da_arena_alloc(arena_, bytes, alignment, &block));
        return block;
    }
    void do_deallocate(void *, std::size_t, std::size_t) override {}
    bool do_is_equal(const memory_resource &other) const noexcept override {
        return this == &other;
    }

    da_arena *arena_ = nullptr;
};

int main() {
    ArenaResource memory(16 << 20);
    for (const std::size_t tokens : {128, 1 << 20, 16}) {
        try {
            std::pmr::vector<float> hidden(tokens * 384, 1.0f, &memory);
            const auto misalignment = reinterpret_cast<std::uintptr_t>(hidden.data()) % 256;
            std::cout << tokens << " tokens: sum " << std::reduce(hidden.begin(), hidden.end())
                      << ", " << misalignment << " bytes off a 256-byte boundary\n";
        } catch (const std::bad_alloc &) {
            std::cout << tokens << " tokens: " << da_last_error() << '\n';
        }
        memory.reset();
    }
}
