// device-arena for C++17: move-only owners over device_arena.h, whose comments have the details.
//
// - A failure throws device_arena::Error, and leaves every block as it was.
// - Owners may be destroyed in any order. Each keeps alive what it needs, so a block may outlive its
//   pool, and a scope its arena. Memory that you wrap has to outlive them all.
// - An owner that was moved from is empty, and so is a new one with no arguments. It can be destroyed
//   or assigned to, and its methods throw.
// - Pools and KV caches are for any number of threads. An arena with its scopes is for one at a time.
// - get() lends the C handle, for the functions that have no method here. Do not destroy it.

#ifndef DEVICE_ARENA_HPP
#define DEVICE_ARENA_HPP

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <memory_resource>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "device_arena.h"

namespace device_arena {

// Why a call failed. what() names the cause.
class Error : public std::runtime_error {
  public:
    Error(da_status status, const std::string &message)
        : std::runtime_error(message), status_(status) {}

    da_status status() const noexcept { return status_; }
    // For DA_OUT_OF_MEMORY, the bytes that were asked for, and those that were live. Otherwise 0.
    std::size_t requested() const noexcept { return requested_; }
    std::size_t live() const noexcept { return live_; }
    // The limit, if that is what ran out. Otherwise 0.
    std::size_t limit() const noexcept { return limit_; }
    // Whether the same request may be served once others have freed their memory.
    bool is_temporary() const noexcept { return is_temporary_; }

  private:
    friend void check(da_status status);

    da_status status_;
    std::size_t requested_ = 0;
    std::size_t live_ = 0;
    std::size_t limit_ = 0;
    bool is_temporary_ = false;
};

// Throws if a C function has failed: check(da_pool_allow_peer(pool.get(), 1)).
inline void check(da_status status) {
    if (status == DA_OK) return;
    Error error(status, da_last_error());
    error.requested_ = da_last_error_requested();
    error.live_ = da_last_error_live();
    error.limit_ = da_last_error_limit();
    error.is_temporary_ = da_last_error_is_temporary() != 0;
    throw Error(error);
}

// A struct of the C interface that starts with its defaults, and with its struct_size set.
template <class Struct> struct Sized : Struct {
    Sized() noexcept : Struct() { this->struct_size = sizeof(Struct); }
};

using DeviceOptions = Sized<da_device_options>;
using PoolOptions = Sized<da_pool_options>;
using ChildOptions = Sized<da_child_options>;
using BlockOptions = Sized<da_block_options>;
using KvOptions = Sized<da_kv_options>;
using KvTables = Sized<da_kv_tables>;

namespace detail {

template <auto destroy> struct Deleter {
    template <class T> void operator()(T *handle) const noexcept { destroy(handle); }
};

template <class T, auto destroy> using Handle = std::unique_ptr<T, Deleter<destroy>>;
using PoolHandle = Handle<da_pool, da_pool_destroy>;

// Calls a C function whose last argument is its result.
template <class Result, class Function, class... Arguments>
Result call(Function function, Arguments... arguments) {
    Result result{};
    check(function(arguments..., &result));
    return result;
}

// What an owner's `pointer` points to, unless the owner is empty.
template <class Pointer> auto *filled(const Pointer &pointer, const char *owner) {
    if (!pointer) {
        throw Error(DA_INVALID_INPUT, std::string("the ") + owner + " is empty: was it moved from?");
    }
    return pointer.get();
}

// The C string of `text`, which must not end early.
inline const char *whole(const std::string &text, const char *what) {
    if (text.find('\0') != std::string::npos) {
        throw Error(DA_INVALID_INPUT, std::string(what) + " cannot have a zero byte");
    }
    return text.c_str();
}

// A shared_ptr that can only be moved, which makes its owner move-only.
template <class T> struct Share : std::shared_ptr<T> {
    Share() = default;
    explicit Share(std::shared_ptr<T> pointer) noexcept : std::shared_ptr<T>(std::move(pointer)) {}
    Share(const Share &) = delete;
    Share(Share &&) noexcept = default;
    Share &operator=(const Share &) = delete;
    Share &operator=(Share &&) noexcept = default;
    ~Share() = default;
};

// An arena, or one of its scopes. A scope keeps the levels around it alive, so they end from the
// innermost outwards, in whichever order their owners go.
struct Level {
    Level() = default;
    Level(const Level &) = delete;
    Level &operator=(const Level &) = delete;
    ~Level() {
        if (!outer) return;
        da_arena_rewind(arena, start);
        outer->has_scope = false;
    }

    // The arena, for a call that moves its cursor.
    da_arena *innermost() const {
        if (has_scope) {
            throw Error(DA_INVALID_INPUT, "the arena has an open scope: use the scope, or allocate "
                                          "results before opening it");
        }
        return arena;
    }

    da_arena *arena = nullptr;
    bool is_host = false;
    bool has_scope = false;
    // An arena has the first, and a scope the other two.
    Handle<da_arena, da_arena_destroy> handle;
    std::shared_ptr<Level> outer;
    da_mark start = 0;
};

// A pool's place in its family, which lasts as long as anything that came from the pool.
//
// Blocks are valid while any handle of their family is, and any handle frees them. So only the root's
// is kept here. A child's goes with its Pool, which ends its reservation at once.
struct Member {
    // Added to `owners` while Pool::free_all runs.
    static constexpr std::size_t FREEING_ALL = SIZE_MAX / 2 + 1;

    std::shared_ptr<da_pool> root;
    std::shared_ptr<Member> parent;
    std::size_t depth = 0;
    bool is_host = false;
    // The Blocks and PoolResources of this pool and its descendants.
    std::atomic<std::size_t> owners{0};
};

inline std::shared_ptr<Member> member_below(const std::shared_ptr<Member> &parent) {
    auto member = std::make_shared<Member>();
    member->root = parent->root;
    member->parent = parent;
    member->depth = parent->depth + 1;
    member->is_host = parent->is_host;
    return member;
}

// Counts as one of a pool's `owners`. Those free their memory themselves, so free_all must not.
class Ownership {
  public:
    explicit Ownership(std::shared_ptr<Member> member) : member_(std::move(member)) {
        std::size_t seen = 0;
        for (Member *it = member_.get(); it != nullptr; it = it->parent.get()) seen |= it->owners++;
        if (seen >= Member::FREEING_ALL) {
            leave();
            throw Error(DA_INVALID_INPUT, "another thread is freeing all of the pool's blocks");
        }
    }
    Ownership() = default;
    Ownership(const Ownership &) = delete;
    Ownership(Ownership &&) noexcept = default;
    Ownership &operator=(const Ownership &) = delete;
    Ownership &operator=(Ownership &&) = delete;
    ~Ownership() { leave(); }

    void swap(Ownership &other) noexcept { member_.swap(other.member_); }
    da_pool *root() const noexcept { return member_->root.get(); }

  private:
    void leave() noexcept {
        for (Member *it = member_.get(); it != nullptr; it = it->parent.get()) it->owners--;
    }

    std::shared_ptr<Member> member_;
};

// What ends with a Pool. Its handle may live on, in the family or a resource, but the contexts of its
// callbacks need not.
struct OpenPool {
    OpenPool(std::shared_ptr<da_pool> pool, bool root) : handle(std::move(pool)), is_root(root) {}
    OpenPool(const OpenPool &) = delete;
    OpenPool &operator=(const OpenPool &) = delete;
    ~OpenPool() {
        da_pool_on_out_of_memory(handle.get(), nullptr, nullptr);
        if (is_root) da_pool_watch(handle.get(), nullptr, nullptr);
    }

    std::shared_ptr<da_pool> handle;
    bool is_root;
};

} // namespace detail

// A range of memory that grows in place. Move it into an Arena or a Pool to cut it into blocks.
class Device {
  public:
    Device() = default;
    // Opens "cpu", "cuda:N" or "pinned:N"; or "file:FOLDER", for a pool that others sleep in.
    explicit Device(const std::string &name, const DeviceOptions &options = {})
        : handle_(detail::call<da_device *>(da_device_open, detail::whole(name, "a device's name"),
                                            &options)) {}

    // A device over `size` bytes of yours, from their first aligned address. It never frees them.
    static Device wrap(void *data, std::size_t size, const std::string &name = "cpu",
                       const DeviceOptions &options = {}) {
        Device device;
        device.handle_.reset(detail::call<da_device *>(
            da_device_wrap, detail::whole(name, "a device's name"), data, size, &options));
        return device;
    }

    // Backs the first `size` bytes with memory. Nothing moves, and the device never shrinks.
    void reserve(std::size_t size) { check(da_device_reserve(get(), size)); }
    // Returns to the system every whole page after the first `keep` bytes.
    void trim(std::size_t keep = 0) { check(da_device_trim(get(), keep)); }
    // Has a device from wrap() let go of its memory, and take this.
    void repoint(void *data, std::size_t size) { check(da_device_repoint(get(), data, size)); }

    void *data() const { return detail::call<void *>(da_device_data, get()); }
    // The bytes that are backed by memory: those that were reserved, rounded up to whole pages.
    std::size_t size() const { return detail::call<std::size_t>(da_device_size, get()); }
    // Whether the host can read and write the memory.
    bool is_host() const { return detail::call<int>(da_device_is_host, get()) != 0; }

    da_device *get() const { return detail::filled(handle_, "Device"); }
    explicit operator bool() const noexcept { return handle_ != nullptr; }

  private:
    detail::Handle<da_device, da_device_destroy> handle_;
};

// Carves blocks out of a device one after another, and frees them all at once.
class Arena {
  public:
    Arena() = default;
    // `limit` bounds the used bytes; 0 means none.
    explicit Arena(Device device, std::size_t limit = 0)
        : level_(std::make_shared<detail::Level>()) {
        level_->is_host = device.is_host();
        level_->arena = detail::call<da_arena *>(da_arena_create, device.get(), limit);
        level_->handle.reset(level_->arena);
    }

    // A block at `alignment` or the device's, whichever is greater. Its contents are left-overs.
    void *alloc(std::size_t size, std::size_t alignment = 0) {
        return detail::call<void *>(da_arena_alloc, level().innermost(), size, alignment);
    }
    // The same, but the block and its padding are filled with zeros.
    void *alloc_zeroed(std::size_t size, std::size_t alignment = 0) {
        return detail::call<void *>(da_arena_alloc_zeroed, level().innermost(), size, alignment);
    }

    // An arena for scratch memory, whose blocks are freed when it is destroyed. This one's blocks stay
    // valid meanwhile, but it throws if it is asked for more, or reset. Scopes nest.
    [[nodiscard]] Arena scope() {
        Arena inner;
        inner.level_ = detail::Share(std::make_shared<detail::Level>());
        inner.level_->start = detail::call<da_mark>(da_arena_mark, level().innermost());
        inner.level_->arena = level_->arena;
        inner.level_->is_host = level_->is_host;
        inner.level_->outer = level_;
        level_->has_scope = true;
        return inner;
    }

    // Frees every block; in a scope, those of the scope. The memory stays held for the next request.
    void reset() {
        da_arena *arena = level().innermost();
        check(level_->outer ? da_arena_rewind(arena, level_->start) : da_arena_reset(arena));
    }

    // Frees every block of an arena over wrapped memory, and goes on in this memory instead.
    void repoint(void *data, std::size_t size) {
        if (level().outer) throw Error(DA_INVALID_INPUT, "a scope cannot repoint its arena");
        check(da_arena_repoint(level_->innermost(), data, size));
    }

    // Returns to the system the pages after the first `keep` bytes that no block touches.
    void trim(std::size_t keep = 0) { check(da_arena_trim(get(), keep)); }
    // Moves the one limit of the arena and its scopes; 0 lifts it.
    void set_limit(std::size_t limit) { check(da_arena_set_limit(get(), limit)); }

    // Where the device's memory starts.
    void *data() const { return detail::call<void *>(da_arena_data, get()); }
    da_arena_stats stats() const {
        Sized<da_arena_stats> stats;
        check(da_arena_get_stats(get(), &stats));
        return stats;
    }

    da_arena *get() const { return level().arena; }
    explicit operator bool() const noexcept { return level_ != nullptr; }

  private:
    friend class ArenaResource;

    detail::Level &level() const { return *detail::filled(level_, "Arena"); }

    detail::Share<detail::Level> level_;
};

// What Arena::scope gives. A function that takes an Arena& accepts both.
using Scope = Arena;

// A block of a Pool, which frees itself. An empty one has a null data() and a size() of 0.
class Block {
  public:
    Block() = default;
    Block(const Block &) = delete;
    Block(Block &&other) noexcept { swap(other); }
    Block &operator=(const Block &) = delete;
    Block &operator=(Block &&other) noexcept {
        Block(std::move(other)).swap(*this);
        return *this;
    }
    ~Block() {
        if (data_ != nullptr) da_pool_free(ownership_.root(), data_);
    }

    // On a GPU, only the device can follow this pointer.
    void *data() const noexcept { return data_; }
    std::size_t size() const noexcept { return size_; }

    // Changes the size of a block that was made with a `max_size`. It does not move.
    void resize(std::size_t size) {
        check(da_pool_resize(pool(), data_, size));
        size_ = size;
    }
    // Prepares the block for work on another cudaStream_t, as da_pool_use_on does.
    void use_on(void *stream) const { check(da_pool_use_on(pool(), data_, stream)); }
    // Says that a cudaStream_t has work on the block, as da_pool_record_stream does.
    void record_stream(void *stream) const { check(da_pool_record_stream(pool(), data_, stream)); }

    // Frees the block now.
    void reset() noexcept { Block().swap(*this); }
    explicit operator bool() const noexcept { return data_ != nullptr; }

  private:
    friend class Pool;

    Block(detail::Ownership ownership, da_pool *pool, std::size_t size, const BlockOptions &options)
        : ownership_(std::move(ownership)),
          data_(detail::call<void *>(da_pool_alloc_with, pool, size, &options)), size_(size) {}

    void swap(Block &other) noexcept {
        ownership_.swap(other.ownership_);
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
    }

    da_pool *pool() const {
        if (data_ == nullptr) throw Error(DA_INVALID_INPUT, "the Block is empty: was it moved from?");
        return ownership_.root();
    }

    detail::Ownership ownership_;
    void *data_ = nullptr;
    std::size_t size_ = 0;
};

// What a pool has given up to sleep.
struct Slept {
    std::size_t freed_bytes = 0;
    std::size_t saved_bytes = 0;
};

class Wait;

// Serves blocks that are freed in any order, under a limit.
class Pool {
  public:
    Pool() = default;
    // `limit` bounds the held bytes; 0 means none.
    explicit Pool(Device device, std::size_t limit = 0)
        : Pool(std::move(device), with_limit<PoolOptions>(limit)) {}
    Pool(Device device, const PoolOptions &options) : member_(std::make_shared<detail::Member>()) {
        member_->is_host = device.is_host();
        member_->root =
            detail::PoolHandle(detail::call<da_pool *>(da_pool_create_with, device.get(), &options));
        open_ = detail::Share(std::make_shared<detail::OpenPool>(member_->root, true));
    }

    // A block at the device's alignment. Its contents are left-overs, unless it is `zeroed`.
    [[nodiscard]] Block alloc(std::size_t size, const BlockOptions &options = {}) const {
        return {detail::Ownership(member_), get(), size, options};
    }
    // The same, but the block and its padding are filled with zeros.
    [[nodiscard]] Block alloc_zeroed(std::size_t size) const {
        BlockOptions options;
        options.zeroed = 1;
        return alloc(size, options);
    }

    // A block with no owner. It lasts until free_raw or free_all, or until the pool's family and all
    // that came from it are gone.
    [[nodiscard]] void *alloc_raw(std::size_t size, const BlockOptions &options = {}) const {
        return detail::call<void *>(da_pool_alloc_with, get(), size, &options);
    }
    // Frees a block from alloc_raw, of any pool of the family.
    void free_raw(void *block) const { check(da_pool_free(get(), block)); }
    // Frees every block from alloc_raw of this pool and its descendants, as after a batch. It throws
    // while any of them has a Block or a PoolResource, which would be left with freed memory.
    void free_all() const {
        da_pool *pool = get();
        std::size_t owners = 0;
        if (!member_->owners.compare_exchange_strong(owners, detail::Member::FREEING_ALL)) {
            throw Error(DA_INVALID_INPUT,
                        owners >= detail::Member::FREEING_ALL
                            ? "another thread is freeing all of the pool's blocks"
                            : "cannot free all blocks while a Block or a PoolResource owns some: "
                              "destroy it, or give the batch a child pool of its own");
        }
        const da_status status = da_pool_free_all(pool);
        member_->owners -= detail::Member::FREEING_ALL;
        check(status);
    }

    // A pool that takes its pages from this one, and has a limit and figures of its own. What it has
    // reserved ends with it, although its blocks live on.
    [[nodiscard]] Pool child(std::size_t limit = 0) const {
        return child(with_limit<ChildOptions>(limit));
    }
    [[nodiscard]] Pool child(const ChildOptions &options) const {
        return {detail::PoolHandle(detail::call<da_pool *>(da_pool_create_child, get(), &options)),
                member_};
    }
    // The same for an event loop.
    [[nodiscard]] Wait begin_child(const ChildOptions &options, std::function<void()> on_room) const;

    // Returns free pages to the system until at most `keep` bytes are held.
    void trim(std::size_t keep = 0) const { check(da_pool_trim(get(), keep)); }
    // Moves the limit; 0 lifts it. It throws if live blocks need more.
    void set_limit(std::size_t limit) const { check(da_pool_set_limit(get(), limit)); }
    std::size_t limit() const { return detail::call<std::size_t>(da_pool_get_limit, get()); }
    // A size that alloc would serve now.
    std::size_t available() const { return detail::call<std::size_t>(da_pool_available, get()); }

    // Saves the live blocks in `target`, and returns all of the pool's memory to the system. Every
    // address stays, but until the pool wakes, its blocks and containers must not be read or written.
    Slept sleep(const Pool &target) const {
        Slept slept;
        check(da_pool_sleep(get(), target.get(), &slept.freed_bytes, &slept.saved_bytes));
        return slept;
    }
    // The same with nothing saved. The blocks wake as zeros.
    Slept sleep_discarding() const {
        return {detail::call<std::size_t>(da_pool_sleep_discarding, get()), 0};
    }
    // Takes the memory and the contents back, and waits so long for room. If it throws, the pool is
    // still asleep, and whole.
    void wake(std::uint64_t wait_ms = 0) const { check(da_pool_wake(get(), wait_ms)); }
    // The same for an event loop. The Wait gives an empty result once the pool is awake.
    [[nodiscard]] Wait begin_wake(std::function<void()> on_room) const;
    bool is_asleep() const { return detail::call<int>(da_pool_is_asleep, get()) != 0; }

    da_pool_stats stats() const {
        Sized<da_pool_stats> stats;
        check(da_pool_get_stats(get(), &stats));
        return stats;
    }
    // The live blocks, a line for each label.
    std::string report() const {
        const detail::Handle<char, da_text_destroy> text(detail::call<char *>(da_pool_report, get()));
        return text.get();
    }

    da_pool *get() const { return detail::filled(open_, "Pool")->handle.get(); }
    explicit operator bool() const noexcept { return open_ != nullptr; }

  private:
    friend class KvCache;
    friend class PoolResource;
    friend class Wait;

    Pool(detail::PoolHandle child, const std::shared_ptr<detail::Member> &parent)
        : member_(detail::member_below(parent)),
          open_(std::make_shared<detail::OpenPool>(std::move(child), false)) {}

    template <class Options> static Options with_limit(std::size_t limit) noexcept {
        Options options;
        options.limit = limit;
        return options;
    }

    const std::shared_ptr<detail::Member> &member() const {
        detail::filled(member_, "Pool");
        return member_;
    }

    detail::Share<detail::Member> member_;
    detail::Share<detail::OpenPool> open_;
};

// What a memory resource throws where its arena or pool has no room, as containers expect.
class BadAlloc : public std::bad_alloc {
  public:
    // NOLINTNEXTLINE(bugprone-throw-keyword-missing): it is kept, to be thrown inside this one.
    explicit BadAlloc(Error error) noexcept : error_(std::move(error)) {}

    const char *what() const noexcept override { return error_.what(); }
    const Error &error() const noexcept { return error_; }

  private:
    Error error_;
};

namespace detail {

// What the two resources share. Containers keep a resource's address, so it cannot move.
class Resource : public std::pmr::memory_resource {
  public:
    Resource(const Resource &) = delete;
    Resource &operator=(const Resource &) = delete;
    ~Resource() override = default;

  protected:
    explicit Resource(bool is_host) {
        if (!is_host) {
            throw Error(DA_INVALID_INPUT, "a memory resource needs memory that the host can use");
        }
    }

  private:
    virtual void *take(std::size_t size, std::size_t alignment) = 0;

    void *do_allocate(std::size_t size, std::size_t alignment) final {
        try {
            return take(size, alignment);
        } catch (const Error &error) {
            if (error.status() != DA_OUT_OF_MEMORY && error.status() != DA_OVERFLOW) throw;
            throw BadAlloc(error);
        }
    }
    bool do_is_equal(const memory_resource &other) const noexcept final { return this == &other; }
};

} // namespace detail

// Serves std::pmr containers from an arena or a scope on the host, which it keeps alive. Their memory
// is freed with the arena's other blocks, so destroy them before a reset.
class ArenaResource final : public detail::Resource {
  public:
    explicit ArenaResource(Arena &arena) : Resource(arena.level().is_host), level_(arena.level_) {}

  private:
    void *take(std::size_t size, std::size_t alignment) override {
        return detail::call<void *>(da_arena_alloc, level_->innermost(), size, alignment);
    }
    void do_deallocate(void *, std::size_t, std::size_t) override {}

    std::shared_ptr<detail::Level> level_;
};

// Serves std::pmr containers from a pool on the host, which it keeps alive, on any number of threads.
class PoolResource final : public detail::Resource {
  public:
    explicit PoolResource(const Pool &pool)
        : Resource(pool.member()->is_host), ownership_(pool.member_), pool_(pool.open_->handle) {}

  private:
    void *take(std::size_t size, std::size_t alignment) override {
        return detail::call<void *>(da_pool_alloc, pool_.get(), size, alignment);
    }
    void do_deallocate(void *block, std::size_t, std::size_t) override {
        da_pool_free(pool_.get(), block);
    }

    detail::Ownership ownership_;
    std::shared_ptr<da_pool> pool_;
};

// What the tokens from `start` up to `end` stand for, such as an image by its hash.
struct PromptKey {
    std::size_t start = 0;
    std::size_t end = 0;
    std::string bytes;
};

// A prompt's tokens, with all else that its keys and values depend on. A vector converts to one.
struct Prompt {
    Prompt(std::vector<std::uint32_t> all_tokens = {}) : tokens(std::move(all_tokens)) {}

    std::vector<std::uint32_t> tokens;
    // Name spaces share nothing, so give one to each tenant or adapter.
    std::string name_space;
    std::vector<PromptKey> keys;
    // Whether a lookup is for work that is running already, which no waiting request holds up.
    bool running = false;
};

// The keys and values of one request's tokens, in blocks of a KvCache.
class Sequence {
  public:
    Sequence() = default;

    // The number of tokens, forgotten ones included.
    std::size_t size() const { return detail::call<std::size_t>(da_sequence_len, get()); }
    // The position after the last token that has been forgotten, or 0.
    std::size_t start() const { return detail::call<std::size_t>(da_sequence_start, get()); }
    // The most tokens that grow would add now.
    std::size_t room() const { return detail::call<std::size_t>(da_sequence_room, get()); }
    // The number of each block, in order.
    std::vector<std::uint32_t> table() const {
        const std::uint32_t *blocks = nullptr;
        const auto count = detail::call<std::size_t>(da_sequence_table, get(), &blocks);
        return {blocks, blocks + count};
    }

    // Adds tokens that read as zeros, all or none.
    void grow(std::size_t tokens) { check(da_sequence_grow(get(), tokens)); }
    // Drops the tokens from position `size` on.
    void truncate(std::size_t size) { check(da_sequence_truncate(get(), size)); }
    // Forgets the tokens before `position`, as a sliding window does.
    void forget_before(std::size_t position) { check(da_sequence_forget_before(get(), position)); }
    // A second sequence with the same tokens. It shares every block until one of them writes it.
    [[nodiscard]] Sequence fork() const {
        return {detail::call<da_sequence *>(da_sequence_fork, get()), member_};
    }
    // Lets later lookups find the whole blocks of these first tokens, which have been written.
    void publish(const std::vector<std::uint32_t> &tokens) {
        check(da_sequence_publish(get(), tokens.data(), tokens.size()));
    }

    // One token's bytes in one plane, to read. They are valid until the sequence next changes.
    const void *token(std::size_t plane, std::size_t position) const {
        return detail::call<const void *>(da_sequence_token, get(), plane, position);
    }
    // The same, to write. If the block is shared, the sequence gets a copy first.
    void *token_mut(std::size_t plane, std::size_t position) {
        return detail::call<void *>(da_sequence_token_mut, get(), plane, position);
    }

    da_sequence *get() const { return detail::filled(handle_, "Sequence"); }
    explicit operator bool() const noexcept { return handle_ != nullptr; }

  private:
    friend class KvCache;
    friend class Wait;

    Sequence(da_sequence *handle, std::shared_ptr<detail::Member> member) noexcept
        : member_(std::move(member)), handle_(handle) {}

    // Owns the `count` sequences that `give` writes. Nothing can throw in between.
    template <class Give>
    static std::vector<Sequence> from(std::size_t count, const std::shared_ptr<detail::Member> &member,
                                      Give give) {
        std::vector<da_sequence *> handles(count);
        std::vector<Sequence> sequences(count);
        check(give(handles.data()));
        for (std::size_t at = 0; at < count; at++) sequences[at] = {handles[at], member};
        return sequences;
    }

    // Keeps the family's blocks from alloc_raw, as every other owner does.
    std::shared_ptr<detail::Member> member_;
    detail::Handle<da_sequence, da_sequence_destroy> handle_;
};

// A request that has got its room: its child pool, and a sequence in each cache that it asked for.
struct Admitted {
    Pool request;
    std::vector<Sequence> sequences;
};

// A request's place in the line for room, for an event loop. Destroying it leaves the line.
//
// Call poll() once at first, and again after each call of the `on_room` that it was made with. That
// runs on the thread that frees memory, so it only signals: it must not use this library, nor throw.
class Wait {
  public:
    Wait() = default;

    // Tries again, and gives nothing while there is no room. A result or an exception is final.
    [[nodiscard]] std::optional<Admitted> poll() {
        State &state = *detail::filled(state_, "Wait");
        da_pool *pool = nullptr;
        auto sequences = Sequence::from(state.caches, state.parent, [&](da_sequence **handles) {
            return da_wait_poll(state.handle.get(), &pool, handles);
        });
        if (pool == nullptr) return std::nullopt;
        if (!state.parent) return Admitted{};
        return Admitted{Pool(detail::PoolHandle(pool), state.parent), std::move(sequences)};
    }

    explicit operator bool() const noexcept { return state_ != nullptr; }

  private:
    friend class KvCache;
    friend class Pool;

    struct State {
        std::function<void()> on_room;
        // Null for a pool that wakes, where C gives no new handle.
        std::shared_ptr<detail::Member> parent;
        std::size_t caches = 0;
        // Last, so that it is destroyed before `on_room` is.
        detail::Handle<da_wait, da_wait_destroy> handle;
    };

    // `begin` is the C function, and gets its last three arguments.
    template <class Begin>
    Wait(std::function<void()> on_room, std::shared_ptr<detail::Member> parent, std::size_t caches,
         Begin begin)
        : state_(new State{std::move(on_room), std::move(parent), caches, nullptr}) {
        if (!state_->on_room) throw Error(DA_INVALID_INPUT, "`on_room` is empty");
        const da_wake ring = [](void *state) noexcept { static_cast<State *>(state)->on_room(); };
        state_->handle.reset(detail::call<da_wait *>(begin, ring, state_.get()));
    }

    std::unique_ptr<State> state_;
};

inline Wait Pool::begin_child(const ChildOptions &options, std::function<void()> on_room) const {
    return {std::move(on_room), member(), 0,
            [&](auto... rest) { return da_pool_begin_child(get(), &options, rest...); }};
}

inline Wait Pool::begin_wake(std::function<void()> on_room) const {
    return {std::move(on_room), nullptr, 0,
            [&](auto... rest) { return da_pool_begin_wake(get(), rest...); }};
}

struct AdmitOptions {
    // More room that is kept for the request's own blocks, such as activations.
    std::size_t reserve = 0;
    // How long to wait for room, in line with others. UINT64_MAX waits for ever.
    std::uint64_t wait_ms = 0;
    // The request's parent, such as a tenant. By default it is the cache's pool.
    const Pool *under = nullptr;
};

// The keys and values of a language model's sequences, in shared blocks under a pool's limit.
class KvCache {
  public:
    // One for each kind of layer, in a model that mixes full and windowed ones.
    using Caches = std::vector<std::reference_wrapper<const KvCache>>;
    // The sequences of one step, each with its number of new tokens.
    using Batch = std::vector<std::pair<std::reference_wrapper<Sequence>, std::size_t>>;

    KvCache() = default;
    // Each token has `token_bytes` in each of `planes`. A plane is one layer's keys, or its values.
    KvCache(const Pool &pool, std::size_t planes, std::size_t token_bytes,
            const KvOptions &options = {})
        : member_(pool.member()),
          handle_(detail::call<da_kv_cache *>(da_kv_cache_create, pool.get(), planes, token_bytes,
                                              &options)) {}

    // A child pool for a request, and a sequence with the longest cached prefix and with room to reach
    // so many `tokens`. All or nothing; after a refusal, see Error::is_temporary.
    [[nodiscard]] std::pair<Pool, Sequence> admit(const Prompt &prompt, std::size_t tokens,
                                                  const AdmitOptions &options = {}) const {
        Admitted admitted = admit_all({*this}, prompt, tokens, options);
        return {std::move(admitted.request), std::move(admitted.sequences.front())};
    }
    // The same in several caches at once.
    [[nodiscard]] static Admitted admit_all(const Caches &caches, const Prompt &prompt,
                                            std::size_t tokens, const AdmitOptions &options = {}) {
        const Query query(caches, prompt, options);
        da_pool *pool = nullptr;
        auto sequences = Sequence::from(caches.size(), query.parent, [&](da_sequence **handles) {
            return query.ask(da_prompt_admit, tokens, &query.admit, &pool, handles);
        });
        return {Pool(detail::PoolHandle(pool), query.parent), std::move(sequences)};
    }
    // The same for an event loop.
    [[nodiscard]] static Wait begin_admission(const Caches &caches, const Prompt &prompt,
                                              std::size_t tokens, std::function<void()> on_room,
                                              const AdmitOptions &options = {}) {
        const Query query(caches, prompt, options);
        return {std::move(on_room), query.parent, caches.size(), [&](auto... rest) {
                    return query.ask(da_prompt_begin_admission, tokens, &query.admit, rest...);
                }};
    }

    // A sequence with the longest cached prefix of the prompt. No room is kept for it.
    [[nodiscard]] Sequence lookup(const Prompt &prompt = {}) const {
        da_sequence *sequence = nullptr;
        check(Query({*this}, prompt, {}).ask(da_prompt_lookup, &sequence));
        return {sequence, member_};
    }
    // The length that lookup would find. It changes no figure, and no order of eviction.
    std::size_t peek(const Prompt &prompt) const {
        std::size_t size = 0;
        check(Query({*this}, prompt, {}).ask(da_prompt_peek, &size));
        return size;
    }

    // Grows every sequence of the batch, or none.
    void grow(const Batch &batch) const { check(ask(da_kv_cache_grow, batch)); }
    // The blocks that grow would take. It fits exactly if that is at most available_blocks().
    std::size_t blocks_needed(const Batch &batch) const {
        std::size_t blocks = 0;
        check(ask(da_kv_cache_blocks_needed, batch, &blocks));
        return blocks;
    }
    std::size_t available_blocks() const {
        return detail::call<std::size_t>(da_kv_cache_available_blocks, get());
    }
    // Describes a batch that has just grown, for a paged-attention kernel.
    void write_tables(const Batch &batch, const KvTables &tables) const {
        check(ask(da_kv_cache_write_tables, batch, &tables));
    }

    // Where a kernel finds a plane of block 0, and the bytes from one block to the next.
    void *plane(std::size_t index) const {
        return detail::call<void *>(da_kv_cache_plane, get(), index);
    }
    std::size_t block_stride() const {
        return detail::call<std::size_t>(da_kv_cache_block_stride, get());
    }

    // Forgets every cached prefix.
    void clear() const { check(da_kv_cache_clear(get())); }
    da_kv_stats stats() const {
        Sized<da_kv_stats> stats;
        check(da_kv_cache_get_stats(get(), &stats));
        return stats;
    }

    da_kv_cache *get() const { return detail::filled(handle_, "KvCache"); }
    explicit operator bool() const noexcept { return handle_ != nullptr; }

  private:
    // A prompt, its caches and its options, as C takes them. It borrows them all.
    struct Query {
        Query(const Caches &caches, const Prompt &asked, const AdmitOptions &options)
            : prompt(asked) {
            for (const KvCache &cache : caches) {
                handles.push_back(cache.get());
                // The library too takes the deepest of the caches' pools.
                if (!parent || cache.member_->depth >= parent->depth) parent = cache.member_;
            }
            for (const PromptKey &key : prompt.keys) {
                keys.push_back({key.start, key.end, key.bytes.data(), key.bytes.size()});
            }
            admit.reserve = options.reserve;
            admit.wait_ms = options.wait_ms;
            if (options.under != nullptr) {
                admit.under = options.under->get();
                parent = options.under->member_;
            }
        }

        template <class Function, class... Rest>
        da_status ask(Function function, Rest... rest) const {
            Sized<da_prompt> asked;
            asked.tokens = prompt.tokens.data();
            asked.len = prompt.tokens.size();
            asked.name_space = detail::whole(prompt.name_space, "a name space");
            asked.keys = keys.data();
            asked.key_count = keys.size();
            asked.running = prompt.running ? 1 : 0;
            return function(&asked, handles.data(), handles.size(), rest...);
        }

        const Prompt &prompt;
        std::vector<const da_kv_cache *> handles;
        std::vector<da_prompt_key> keys;
        Sized<da_admit_options> admit;
        std::shared_ptr<detail::Member> parent;
    };

    template <class Function, class... Rest>
    da_status ask(Function function, const Batch &batch, Rest... rest) const {
        std::vector<da_sequence *> sequences;
        std::vector<std::size_t> tokens;
        for (const auto &[sequence, count] : batch) {
            sequences.push_back(sequence.get().get());
            tokens.push_back(count);
        }
        return function(get(), sequences.data(), tokens.data(), batch.size(), rest...);
    }

    // An admission needs a handle of the pool's family.
    std::shared_ptr<detail::Member> member_;
    detail::Handle<da_kv_cache, da_kv_cache_destroy> handle_;
};

// A model's weights in a mapped file, read-only. Nothing may change or shorten the file meanwhile.
class Weights {
  public:
    Weights() = default;
    explicit Weights(const std::string &path)
        : handle_(detail::call<da_weights *>(da_weights_map, detail::whole(path, "a path"))) {}

    // The `count` elements that start `offset` bytes in. It throws if they run past the end of the
    // file, or are not aligned for T.
    template <class T> const T *view(std::size_t offset, std::size_t count) const {
        const std::size_t bytes = count > SIZE_MAX / sizeof(T) ? SIZE_MAX : count * sizeof(T);
        return static_cast<const T *>(
            detail::call<const void *>(da_weights_view, get(), offset, bytes, alignof(T)));
    }
    const void *data() const { return view<char>(0, 0); }
    std::size_t size() const { return detail::call<std::size_t>(da_weights_size, get()); }

    da_weights *get() const { return detail::filled(handle_, "Weights"); }
    explicit operator bool() const noexcept { return handle_ != nullptr; }

  private:
    detail::Handle<da_weights, da_weights_destroy> handle_;
};

} // namespace device_arena

#endif // DEVICE_ARENA_HPP
