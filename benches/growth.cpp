// A workspace that grows to 1 GiB in steps of 128 MiB, as Marian's does, and is filled as it grows:
// in place, and by allocating anew and copying. Run it with `tests/cpp/run benchmark`.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "marian_device.hpp"

namespace {

constexpr std::size_t MIB = std::size_t{1} << 20;
constexpr std::size_t STEP = 128 * MIB;
constexpr std::size_t STEPS = 8;
constexpr std::size_t ROUNDS = 9;

class CopyingDevice : public marian::Device {
  public:
    using marian::Device::Device;

    void reserve(std::size_t size) override {
        Bytes larger(static_cast<std::uint8_t *>(std::aligned_alloc(256, size)));
        if (!larger) throw std::bad_alloc();
        std::copy_n(bytes_.get(), size_, larger.get());
        bytes_.swap(larger);
        size_ = size;
    }
    std::uint8_t *data() override { return bytes_.get(); }
    std::size_t size() override { return size_; }

  private:
    struct Free {
        void operator()(void *bytes) const { std::free(bytes); }
    };
    using Bytes = std::unique_ptr<std::uint8_t, Free>;

    Bytes bytes_;
    std::size_t size_ = 0;
};

// Gives how often the memory has moved.
template <class Contender> int grow() {
    Contender device({0, marian::DeviceType::cpu});
    std::vector<std::uintptr_t> addresses;
    for (std::size_t step = 0; step < STEPS; step++) {
        device.reserve(device.size() + STEP);
        addresses.push_back(reinterpret_cast<std::uintptr_t>(device.data()));
        std::memset(device.data() + step * STEP, static_cast<int>(step + 1), STEP);
    }
    for (std::size_t step = 0; step < STEPS; step++) {
        if (device.data()[step * STEP] != step + 1) std::abort();
    }
    return static_cast<int>(std::unique(addresses.begin(), addresses.end()) - addresses.begin()) - 1;
}

struct Row {
    const char *name;
    int (*run)();
    int moves = 0;
    long peak_kib = 0;
    std::vector<double> milliseconds = {};
};

double milliseconds(timeval time) {
    return static_cast<double>(time.tv_sec) * 1e3 + static_cast<double>(time.tv_usec) / 1e3;
}

// Each round has a process of its own, for which the system counts the memory and the time.
void measure(Row &row) {
    const pid_t child = fork();
    if (child == 0) _exit(row.run());
    int status = 0;
    rusage usage{};
    if (child < 0 || wait4(child, &status, 0, &usage) < 0 || !WIFEXITED(status)) std::abort();
    row.moves = WEXITSTATUS(status);
    row.peak_kib = std::max(row.peak_kib, usage.ru_maxrss);
    row.milliseconds.push_back(milliseconds(usage.ru_utime) + milliseconds(usage.ru_stime));
}

} // namespace

int main() {
    std::array<Row, 2> rows{{{"in place", grow<InPlaceDevice>},
                             {"allocating and copying", grow<CopyingDevice>}}};
    for (std::size_t round = 0; round < ROUNDS; round++) {
        for (Row &row : rows) measure(row);
    }
    for (Row &row : rows) {
        std::vector<double> &times = row.milliseconds;
        std::sort(times.begin(), times.end());
        std::printf("%s: %d moves, %ld MiB at most, %.0f (%.0f-%.0f) ms of processor time\n",
                    row.name, row.moves, row.peak_kib >> 10, times[ROUNDS / 2], times[ROUNDS / 4],
                    times[ROUNDS * 3 / 4]);
    }
}
