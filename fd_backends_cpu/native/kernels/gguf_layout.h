// How a weight in one of GGUF's types lies in memory, and how it gets there from the file's bytes.
//
// Q4_0 and Q8_0 are plain codes with a scale, and go into the layout of codes.h. The other types
// have more. Each of their panels is one stream of groups, which GGUF calls blocks:
//
//   group  = float16 scales, [float16 offsets], block...
//   block  = [int8 factors of the scales, int8 factors of the offsets], 4 words, [1 or 2 words]
//
// Every item has a value for each of the panel's outputs. A block has 32 inputs, in eight steps of
// four. The first four words hold each code's low four bits, and the others its high bits.
#pragma once

#include "codes.h"

namespace fd::FD_VARIANT {

constexpr int kStepsInBlock = kBlock / 4;

// A weight is code * scale + offset. Q6_K has no offsets: it is (code - 32) * scale, and each half
// of a block has a scale of its own.
template <Format F>
struct GgufLayout {
  static constexpr GgufType kType = gguf_type(F);
  static constexpr int kHighBits = kType.bits - 4, kBlocks = kType.size / kBlock;
  static constexpr bool kHasFactors = kBlocks > 1, kHasHalves = F == Format::kQ6_K;
  static constexpr bool kHasOffsets = F != Format::kQ5_0 && !kHasHalves;
  static constexpr int kHeadBytes = (kHasOffsets ? 4 : 2) * kPanel;
  static constexpr int kFactorBytes = kHasFactors ? 2 * kPanel : 0;
  static constexpr int kBlockBytes = kFactorBytes + kType.bits * kWordBytes;
  static constexpr int kGroupBytes = kHeadBytes + kBlocks * kBlockBytes;
  static_assert(kGroupBytes == kType.kept_bytes * kPanel);
};

constexpr int kQ6Zero = 32;

// Calls `body.template operator()<F>()` for a format that has this layout.
template <class Body>
FD_INLINE void with_gguf_layout(Format format, Body&& body) {
  if (format == Format::kQ4_1) return body.template operator()<Format::kQ4_1>();
  if (format == Format::kQ5_0) return body.template operator()<Format::kQ5_0>();
  if (format == Format::kQ5_1) return body.template operator()<Format::kQ5_1>();
  if (format == Format::kQ4_K) return body.template operator()<Format::kQ4_K>();
  if (format == Format::kQ5_K) return body.template operator()<Format::kQ5_K>();
  return body.template operator()<Format::kQ6_K>();
}

// One block of a panel, as it lies in memory. `v` chooses one of the panel's two vectors.
template <Format F>
struct PackedBlock {
  using Layout = GgufLayout<F>;
  const char *group, *own;

  FD_INLINE PackedBlock(const Matrix& m, int panel, unsigned block)
      : group(m.data + panel * m.panel_bytes + block / Layout::kBlocks * Layout::kGroupBytes),
        own(group + Layout::kHeadBytes + block % Layout::kBlocks * Layout::kBlockBytes) {}

  // Each lane gets four codes, one to a byte.
  FD_INLINE Ints codes(int step, int v) const {
    const char* words = own + Layout::kFactorBytes + v * sizeof(Bits);
    const Bits low = load<Bits>(words + step / 2 * kWordBytes) >> step % 2 * 4 & 15 * kEachByte;
    if constexpr (Layout::kHighBits == 0) return Ints(low);
    const int bit = step * Layout::kHighBits, shift = 4 - bit % 8;
    const Bits high = load<Bits>(words + (4 + bit / 8) * kWordBytes);
    const uint32_t mask = ((16 << Layout::kHighBits) - 16) * kEachByte;
    return Ints(low | ((shift >= 0 ? high << shift : high >> -shift) & mask));
  }

  // Number 0 is the scale. Number 1 is the offset, or the second half's scale.
  FD_INLINE Vec number(int which, int v) const {
    const Vec head = load_float16(group + 2 * (Layout::kHasOffsets * which * kPanel + v * kLanes));
    if constexpr (!Layout::kHasFactors) return which && !Layout::kHasOffsets ? head * -16 : head;
    const Ints factors = load_widened<int8_t>(own + which * kPanel + v * kLanes);
    return head * __builtin_convertvector(factors, Vec);
  }

  // The weights of one input.
  FD_INLINE Vec weights(int input, int v) const {
    const Ints code = codes(input / 4, v) >> input % 4 * 8 & 0xff;
    if constexpr (Layout::kHasHalves)
      return __builtin_convertvector(code - kQ6Zero, Vec) * number(input / (kBlock / 2), v);
    return mul_add(__builtin_convertvector(code, Vec), number(0, v), number(1, v));
  }
};

// Reads four codes from a group in the file, one to a byte.
template <Format F>
FD_INLINE uint32_t stored_codes(const uint8_t* group, int block, int step) {
  const auto bits = [&](int start, int shift, int count) {
    return load<uint32_t>(group + start + 4 * step) >> shift & ((1 << count) - 1) * kEachByte;
  };
  if constexpr (F == Format::kQ8_0) return bits(2, 0, 8) ^ 128 * kEachByte;
  if constexpr (F == Format::kQ4_K) return bits(16 + block / 2 * 32, block % 2 * 4, 4);
  if constexpr (F == Format::kQ5_K)
    return bits(48 + block / 2 * 32, block % 2 * 4, 4) | bits(16, block, 1) << 4;
  if constexpr (F == Format::kQ6_K)
    return bits(block / 4 * 64 + block % 2 * 32, block % 4 / 2 * 4, 4) |
           bits(128 + block / 4 * 32, block % 4 * 2, 2) << 4;
  // The other types end with 16 bytes, whose low halves are the first 16 codes.
  constexpr int kStart = gguf_type(F).stored_bytes - 16;
  const uint32_t low = bits(kStart - step / 4 * 16, step / 4 * 4, 4);
  if constexpr (gguf_type(F).bits == 4) return low;
  constexpr uint32_t kSpread = 0x204081;  // Multiplying by it moves bit i to bit 8i.
  const uint32_t fifths = load<uint32_t>(group + kStart - 4) >> 4 * step & 15;
  return low | (fifths * kSpread & kEachByte) << 4;
}

// Reads one of a block's two factors. Those of Q4_K and Q5_K have six bits, and share 12 bytes.
template <Format F>
FD_INLINE int stored_factor(const uint8_t* group, int block, int which) {
  if constexpr (F == Format::kQ6_K) return group[192 + 2 * block + which];
  const uint8_t first = group[4 + 4 * which + block % 4], last = group[12 + block % 4];
  const int factor = block < 4 ? first & 63 : (last >> 4 * which & 15) | first >> 6 << 4;
  return which ? -factor : factor;  // The file has minimums, which are subtracted.
}

template <Format F>
void pack_gguf_group(const uint8_t* stored, char* group, int lane) {
  using Layout = GgufLayout<F>;
  std::memcpy(group + 2 * lane, stored + (Layout::kHasHalves ? 208 : 0), 2);
  if constexpr (Layout::kHasOffsets) std::memcpy(group + 2 * (kPanel + lane), stored + 2, 2);
  FD_UNROLL
  for (int block = 0; block < Layout::kBlocks; ++block) {
    char* own = group + Layout::kHeadBytes + block * Layout::kBlockBytes;
    if constexpr (Layout::kHasFactors)
      for (int which : {0, 1}) own[which * kPanel + lane] = stored_factor<F>(stored, block, which);
    uint32_t words[6] = {};
    FD_UNROLL
    for (int step = 0; step < kStepsInBlock; ++step) {
      const uint32_t codes = stored_codes<F>(stored, block, step), bit = step * Layout::kHighBits;
      words[step / 2] |= (codes & 15 * kEachByte) << step % 2 * 4;
      words[4 + bit / 8] |= (codes >> 4 & 3 * kEachByte) << bit % 8;
    }
    FD_UNROLL
    for (int w = 0; w < Layout::kType.bits; ++w)
      std::memcpy(own + Layout::kFactorBytes + w * kWordBytes + 4 * lane, words + w, 4);
  }
}

template <Format F>
void pack_gguf_as_codes(const Matrix& m, int output, const uint8_t* stored) {
  const int count = m.groups.count;
  char* codes = reinterpret_cast<char*>(scratch<struct StoredCodes>(count * (kStepsInBlock + 1)));
  char* scales = codes + count * kBlock;
  for (int g = 0; g < count; ++g, stored += gguf_type(F).stored_bytes) {
    std::memcpy(scales + 2 * g, stored, 2);
    uint32_t steps[kStepsInBlock];
    FD_UNROLL
    for (int step = 0; step < kStepsInBlock; ++step) steps[step] = stored_codes<F>(stored, 0, step);
    std::memcpy(codes + g * kBlock, steps, kBlock);
  }
  pack_codes(m, output, reinterpret_cast<uint8_t*>(codes), scales, nullptr);
}

// Stores one output's weights, which come as the file has them.
inline void pack_gguf(const Matrix& m, int output, const uint8_t* stored) {
  if (m.format == Format::kInt4) return pack_gguf_as_codes<Format::kQ4_0>(m, output, stored);
  if (m.format == Format::kInt8) return pack_gguf_as_codes<Format::kQ8_0>(m, output, stored);
  with_gguf_layout(m.format, [&]<Format F>() {
    char* panel = m.data + output / kPanel * m.panel_bytes;
    for (size_t g = 0; g < size_t(m.groups.count); ++g)
      pack_gguf_group<F>(stored + g * gguf_type(F).stored_bytes,
                         panel + g * GgufLayout<F>::kGroupBytes, output % kPanel);
  });
}

// Dequantizes one output's weights.
inline void unpack_gguf(const Matrix& m, int output, float* out) {
  with_gguf_layout(m.format, [&]<Format F>() {
    for (int input = 0; input < m.inputs; ++input) {
      const int k = m.groups.places ? m.groups.places[input] : input;
      const PackedBlock<F> block(m, output / kPanel, k / kBlock);
      out[input] = block.weights(k % kBlock, output % kPanel / kLanes)[output % kLanes];
    }
  });
}

}  // namespace fd::FD_VARIANT
