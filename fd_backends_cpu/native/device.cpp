// Choosing kernels, and moving data.
#include "device.h"

#include <cstring>

#if defined(FD_X86_VARIANTS)
#include <cpuid.h>
#elif defined(FD_ARM_VARIANTS)
#include <sys/auxv.h>
#endif

namespace fd {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512vnni {
extern const Kernels kKernels;
}
namespace dotprod {
extern const Kernels kKernels;
}

std::vector<const Kernels*> runnable_variants() {
  std::vector<const Kernels*> variants;
#if defined(FD_X86_VARIANTS)
  unsigned a, b, c, d;  // Not every compiler's __builtin_cpu_supports knows F16C.
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) variants.push_back(&avx512vnni::kKernels);
      variants.push_back(&avx512::kKernels);
    }
    variants.push_back(&avx2::kKernels);
  }
#elif defined(FD_ARM_VARIANTS)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) variants.push_back(&dotprod::kKernels);
#endif
  variants.push_back(&baseline::kKernels);
  return variants;
}

Tensor Device::upload(const void* data, int rows, int columns, bool is_int) {
  Tensor out(pool_, rows, columns, is_int);
  // Earlier stages may still read this buffer, so the copy takes its turn in the queue.
  const char* from = static_cast<const char*>(data);
  stream_.submit(1, [to = out.floats(), bytes = std::vector<char>(from, from + out.bytes())](int) {
    std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(to));
  });
  return out;
}

Memory Device::download(const Tensor& x) {
  Memory host(new char[x.bytes()], std::default_delete<char[]>());
  stream_.submit(1, [host, from = x.floats(), bytes = x.bytes()](int) {
    std::memcpy(host.get(), from, bytes);
  });
  return host;
}

void Device::trim() {
  constexpr size_t kKeepBytes = 96 << 20;  // Enough that a small model never maps a buffer twice.
  if (stream_.idle()) pool_->trim(kKeepBytes);
}

void Device::release_memory() {
  stream_.wait(stream_.mark());
  pool_->trim(0);
  // Later weights get pages of their own, so that these can go with their users.
  arena_ = Arena(stream_);
}

void Device::close() {
  release_memory();
  stream_.stop();
}

// Indices that live on the device cannot be checked when an op is queued. They are clamped, so
// that a wrong one gives a wrong row and never a stray access.
Tensor Device::take_rows(const Tensor& x, const Tensor& rows) {
  require(rows.is_int && x.rows > 0, "take_rows: needs int32 indices into at least one row");
  Tensor out(pool_, rows.rows, x.columns, x.is_int);
  const int width = x.width(), last = x.rows - 1;
  for_each_row(rows.rows, width,
               [=, from = x.floats(), at = rows.ints(), to = out.floats()](size_t row) {
                 std::memcpy(to + row * width, from + size_t(std::clamp(at[row], 0, last)) * width,
                             4 * width);
               });
  return out;
}

Tensor Device::carry_tokens(const Tensor& ids, const Tensor& rows, const Tensor& drawn,
                            const Tensor& sources) {
  require(rows.rows == sources.rows && ids.rows > 0 && drawn.rows > 0,
          "carry_tokens: needs one source per row, and tokens on both sides");
  Tensor out = ints(ids.rows, Tensor::kVector);
  stream_.submit(1, [size = ids.rows, count = rows.rows, last = drawn.rows - 1, ids = ids.ints(),
                     rows = rows.ints(), drawn = drawn.ints(), sources = sources.ints(),
                     to = out.ints()](int) {
    std::copy_n(ids, size, to);
    for (int i = 0; i < count; ++i)
      to[std::clamp(rows[i], 0, size - 1)] = std::max(drawn[std::clamp(sources[i], 0, last)], 0);
  });
  return out;
}

}  // namespace fd
