// The device's memory: mapped pages, an arena for weights and a pool for activations.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "kernels.h"

namespace fd {

using Memory = std::shared_ptr<char>;

// Zeroed pages that cost nothing until they are touched; huge ones where the system allows.
inline Memory map_pages(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const size_t alignment = bytes >= kHugePage ? kHugePage : 1, length = bytes + alignment;
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  char* start = reinterpret_cast<char*>(round_up(reinterpret_cast<size_t>(base), alignment));
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return Memory(start, [=](char*) { munmap(base, length); });
}

// Lays weights end to end, so that small ones share huge pages too.
class Arena {
 public:
  Memory take(size_t bytes) {
    constexpr size_t kChunk = 64 << 20;
    bytes = round_up(bytes, 64);
    if (!chunk_ || used_ + bytes > size_) {
      chunk_ = map_pages(std::max(bytes, kChunk));
      size_ = std::max(bytes, kChunk);
      used_ = 0;
    }
    return Memory(chunk_, chunk_.get() + std::exchange(used_, used_ + bytes));
  }

 private:
  Memory chunk_;
  size_t size_ = 0, used_ = 0;
};

// Buffers in powers of two. One may be handed out again while queued stages still use it, because
// whatever writes it next is queued behind them. So only an idle stream allows `trim`.
class Pool {
 public:
  static int size_class(size_t bytes) { return std::bit_width(std::max<size_t>(bytes, 4096) - 1); }

  Memory take(int size_class) {
    std::vector<Memory>& spare = spare_[size_class];
    if (spare.empty()) return map_pages(size_t(1) << size_class);
    Memory memory = std::move(spare.back());
    spare.pop_back();
    spare_bytes_ -= size_t(1) << size_class;
    return memory;
  }

  void give_back(int size_class, Memory memory) {
    spare_[size_class].push_back(std::move(memory));
    spare_bytes_ += size_t(1) << size_class;
  }

  void trim(size_t keep_bytes) {
    for (int size_class = kClasses - 1; spare_bytes_ > keep_bytes;)
      if (spare_[size_class].empty())
        --size_class;
      else
        take(size_class);
  }

 private:
  static constexpr int kClasses = 64;
  std::vector<Memory> spare_[kClasses];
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
        memory_(pool_->take(Pool::size_class(bytes()))) {}
  Tensor(Tensor&&) = default;
  ~Tensor() {
    if (memory_) pool_->give_back(Pool::size_class(bytes()), std::move(memory_));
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
