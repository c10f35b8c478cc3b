// Marian's own allocator on a device that grows in place. Build it with Marian's `src` on the path.
#pragma once

#include <algorithm>
#include <string>

#include <device_arena.hpp>

#include "tensors/device.h"

class InPlaceDevice : public marian::Device {
  public:
    explicit InPlaceDevice(marian::DeviceId id)
        : marian::Device(id),
          memory_(id.type == marian::DeviceType::gpu ? "cuda:" + std::to_string(id.no) : "cpu") {}

    void reserve(std::size_t size) override {
        memory_.reserve(size);
        reserved_ = std::max(reserved_, size);
    }
    std::uint8_t *data() override { return static_cast<std::uint8_t *>(memory_.data()); }
    // Not memory_.size(), which is whole pages. Marian's next free range starts here, and has to
    // join the last one.
    std::size_t size() override { return reserved_; }

  private:
    device_arena::Device memory_;
    std::size_t reserved_ = 0;
};
