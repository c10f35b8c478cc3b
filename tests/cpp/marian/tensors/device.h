// A stand-in for Marian's header of this name: only the names that a subclass of its Device uses.
#pragma once

#include <cstddef>
#include <cstdint>

namespace marian {

enum class DeviceType { gpu, cpu };

struct DeviceId {
    std::size_t no;
    DeviceType type;
};

class Device {
  public:
    explicit Device(DeviceId) {}
    Device(const Device &) = delete;
    Device &operator=(const Device &) = delete;
    virtual ~Device() = default;

    // Makes room for `size` bytes in all, and keeps the contents. They may move.
    virtual void reserve(std::size_t size) = 0;
    virtual std::uint8_t *data() = 0;
    virtual std::size_t size() = 0;
};

} // namespace marian
