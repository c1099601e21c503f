// The device's memory: mapped pages, an arena for weights and a pool for activations.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "kernels.h"
#include "stream.h"

#if defined(FD_GUARD_BUFFERS)
#include <sanitizer/asan_interface.h>
#endif

namespace fd {

using Memory = std::shared_ptr<char>;

// AddressSanitizer knows only where the heap's blocks end. So a build for it gives each weight and
// tensor pages of its own, and marks all that lies around its exact size as out of bounds.
#if defined(FD_GUARD_BUFFERS)
constexpr size_t kGuardBytes = 4096;
inline void forbid(void* start, size_t bytes) { ASAN_POISON_MEMORY_REGION(start, bytes); }
inline void allow(void* start, size_t bytes) { ASAN_UNPOISON_MEMORY_REGION(start, bytes); }
#else
constexpr size_t kGuardBytes = 0;
inline void forbid(void*, size_t) {}
inline void allow(void*, size_t) {}
#endif

constexpr size_t kPage = 4096, kHugePage = 2 << 20;

// Zeroed pages that cost nothing until they are touched; huge ones where the system allows.
inline Memory map_pages(size_t bytes) {
  const size_t alignment = bytes >= kHugePage ? kHugePage : 1;
  const size_t length = bytes + alignment + 2 * kGuardBytes;
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  char* start =
      reinterpret_cast<char*>(round_up(reinterpret_cast<size_t>(base) + kGuardBytes, alignment));
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(start, bytes, MADV_HUGEPAGE);
#endif
  forbid(start - kGuardBytes, kGuardBytes);
  forbid(start + bytes, kGuardBytes);
  return Memory(start, [=](char*) {
    allow(start - kGuardBytes, kGuardBytes);
    allow(start + bytes, kGuardBytes);
    munmap(base, length);
  });
}

// Lays weights end to end, so that small ones share huge pages too.
class Arena {
 public:
  explicit Arena(Stream& stream) : stream_(&stream) {}

  Memory take(size_t bytes) {
    constexpr size_t kChunk = 64 << 20;
    if (kGuardBytes) return map_pages(bytes);
    bytes = round_up(bytes, 64);
    if (!chunk_ || used_ + bytes > size_) {
      chunk_ = map_pages(std::max(bytes, kChunk));
      size_ = std::max(bytes, kChunk);
      used_ = 0;
    }
    fault_in(used_, used_ + bytes);
    return Memory(chunk_, chunk_.get() + std::exchange(used_, used_ + bytes));
  }

 private:
  // Threads that fill a weight all wait for the same new huge page, and in a virtual machine that
  // can take longer than filling it. So each first faults in pages of its own.
  void fault_in(size_t begin, size_t end) {
    const size_t first = round_up(begin, kHugePage);
    if (first + kHugePage >= end) return;
    stream_->submit((end - first - 1) / kHugePage + 1, [=, chunk = chunk_.get()](int page) {
      const size_t start = first + page * kHugePage;
      for (size_t at = start; at < std::min(start + kHugePage, end); at += kPage) chunk[at] = 0;
    });
    stream_->wait(stream_->mark());
  }

  Stream* stream_;
  Memory chunk_;
  size_t size_ = 0, used_ = 0;
};

// Buffers in powers of two. One may be handed out again while queued stages still use it, because
// whatever writes it next is queued behind them. So only an idle stream allows `trim`.
class Pool {
 public:
  static size_t capacity_for(size_t bytes) {
    return kGuardBytes ? bytes : std::bit_ceil(std::max<size_t>(bytes, 4096));
  }

  Memory take(size_t capacity) {
    std::vector<Memory>& spare = spare_[capacity];
    if (spare.empty()) return map_pages(capacity);
    Memory memory = std::move(spare.back());
    spare.pop_back();
    spare_bytes_ -= capacity;
    return memory;
  }

  void give_back(size_t capacity, Memory memory) {
    spare_[capacity].push_back(std::move(memory));
    spare_bytes_ += capacity;
  }

  // The largest buffers go first.
  void trim(size_t keep_bytes) {
    for (auto at = spare_.rbegin(); spare_bytes_ > keep_bytes;)
      if (at->second.empty())
        ++at;
      else
        take(at->first);
  }

 private:
  std::map<size_t, std::vector<Memory>> spare_;  // By capacity.
  size_t spare_bytes_ = 0;
};

// A matrix of float32 or int32 from the pool. A vector has no `columns`.
class Tensor {
 public:
  static constexpr int kVector = -1;

  Tensor(std::shared_ptr<Pool> pool, int rows, int columns, bool is_int)
      : rows(rows),
        columns(columns),
        is_int(is_int),
        pool_(std::move(pool)),
        memory_(pool_->take(Pool::capacity_for(bytes()))) {}
  Tensor(Tensor&&) = default;
  ~Tensor() {
    if (memory_) pool_->give_back(Pool::capacity_for(bytes()), std::move(memory_));
  }

  int width() const { return columns == kVector ? 1 : columns; }
  size_t bytes() const { return 4 * size_t(rows) * width(); }
  float* floats() const { return reinterpret_cast<float*>(memory_.get()); }
  int32_t* ints() const { return reinterpret_cast<int32_t*>(memory_.get()); }

  const int rows, columns;
  const bool is_int;

 private:
  std::shared_ptr<Pool> pool_;
  Memory memory_;
};

}  // namespace fd
