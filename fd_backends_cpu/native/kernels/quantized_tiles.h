// The tiles of a quantized product with float activations: a few rows times a few panels, with
// their sums in registers.
//
// An output is one chain of multiply-adds of inputs and bare codes, so it is in units of the
// current group's scale. Each block first converts it from the last block's units, and adds its
// start. Every tile does just that, so a row has the same bits in any batch.
//
// A tile's `x` has the first blocks of its rows, then their second ones, and so on.
#pragma once

#include "blocks.h"

namespace fd::FD_VARIANT {

// One row's inputs for one block, as the steps read them.
struct Block {
  // Codes are unsigned. To make up for that, a sum starts at minus the inputs' sum times the code
  // of 0.
  float start;
  float inputs[kBlock];
};

template <class P>
FD_INLINE void prepare_floats(const float* x, Block& block) {
  Vec sum{};
  FD_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    Vec factors;
    FD_UNROLL
    for (int j = 0; j < kLanes; ++j) factors[j] = 1 / excess_of_step<P>((i + j) % P::kPerWord);
    store(block.inputs + i, load(x + i) * factors);
    sum += load(x + i);
  }
  const float total = fold_lanes(sum, [](Vec a, Vec b) { return a + b; });
  block.start = P::kFormat == Format::kFp8 || P::kMxfp4 ? 0 : -P::kZero * total;
}

// Writes one row's blocks, `stride` blocks apart.
template <class P>
void prepare_row(const Matrix& m, const float* x, Block* blocks, int stride) {
  x = placed_inputs(m, x);
  for (int k = 0, width = m.groups.width(); k < width; k += kBlock, blocks += stride)
    prepare_floats<P>(x + k, *blocks);
}

// sum = sum * factor + term, in the sum's own register.
FD_INLINE void scale_and_add(Vec& sum, Vec factor, Vec term) {
#if defined(FD_X86_ASM)
  asm volatile("vfmadd213ps %2, %1, %0" : "+v"(sum) : "v"(factor), "v"(term));
#else
  sum = mul_add(sum, factor, term);
#endif
}

// For each step, the bits of its code in every lane.
template <class P>
inline constexpr auto kStepMasks = [] {
  std::array<uint32_t, P::kPerWord> masks{};
  for (int step = 0; step < P::kPerWord; ++step)
    masks[step] = ((1u << P::kBits) - 1) << step * P::kBits;
  return masks;
}();

// Keeps an array out of the registers, which a tile needs for its sums.
FD_INLINE void keep_in_memory(const void* array) { asm volatile("" : : "r"(array) : "memory"); }

// The panels `first`, `first + gap`, ..., which a tile walks together. Each has two vectors.
template <int Panels>
struct PanelCursor {
  const char* word;
  size_t stride, scale, scale_stride;
  int first, gap;
  Prefetch ahead;

  FD_INLINE PanelCursor(const Matrix& m, int first, int gap, Prefetch ahead)
      : word(m.data + first * m.panel_bytes),
        stride(gap * m.panel_bytes),
        scale(first_scale(m.groups, first * kPanel)),
        scale_stride(size_t(gap) * m.groups.count * kPanel),
        first(first),
        gap(gap),
        ahead(ahead) {}

  FD_INLINE int column(int v) const { return (first + v / 2 * gap) * kPanel + v % 2 * kLanes; }
  FD_INLINE size_t scale_at(int v) const { return scale + v / 2 * scale_stride + v % 2 * kLanes; }

  template <class P>
  FD_INLINE void load_group(const Groups& groups, Vec (&scales)[2 * Panels]) const {
    FD_UNROLL
    for (int v = 0; v < 2 * Panels; v += 2)
      __builtin_prefetch(groups.scales + scale_at(v) * groups.scale_bytes() + 4 * kCacheLine);
    load_scales<P, 2 * Panels>(
        groups, scales, [&](int v) { return scale_at(v); }, [&](int v) { return column(v); });
  }

  FD_INLINE void prefetch_word() {
    FD_UNROLL
    for (int p = 0; p < Panels; ++p)
      for (int line = 0; line < kWordBytes; line += kCacheLine)
        __builtin_prefetch(ahead.from + p * stride + line, 0, 2);
    ahead.from += ahead.step;
  }
};

// Adds the products of one block of each panel. With Keeps, its codes are also stored in `kept`.
template <class P, int Rows, int Panels, bool Keeps>
FD_INLINE void add_block(Vec (&sums)[Rows][2 * Panels], const Block* x, PanelCursor<Panels>& panels,
                         Vec* kept) {
  const char* inputs = reinterpret_cast<const char*>(x->inputs);
  const uint32_t* masks = kStepMasks<P>.data();
#pragma GCC unroll 2
  for (int k = 0; k < kBlock; k += P::kPerWord, panels.word += kWordBytes) {
    panels.prefetch_word();
    FD_UNROLL
    for (int step = 0; step < P::kPerWord; ++step, inputs += 4) {
      // No register is free to keep words or masks between steps, so make the compiler load them.
      asm volatile("" : "+r"(panels.word), "+r"(masks));
      const Bits mask = masks[step] - Bits{};
      FD_UNROLL
      for (int v = 0; v < 2 * Panels; v += 2) {
        const char* word = panels.word + v / 2 * panels.stride;
        const auto low = codes_of_step<P>(word, 0, step, mask),
                   high = codes_of_step<P>(word, 1, step, mask);
        if constexpr (Keeps) *kept++ = low, *kept++ = high;
        FD_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const auto own = splat(load<float>(inputs + r * sizeof *x));
          add_product<kInOrder>(sums[r][v], low, own);
          add_product<kInOrder>(sums[r][v + 1], high, own);
        }
      }
    }
  }
}

// Makes some scales the units of a chain, and returns what converts it from the former `units`.
FD_INLINE Vec change_units(Vec& units, Vec scales, bool are_short) {
  // A unit is a divisor, so it cannot be 0. Short scales need no floor: they have their row's.
  constexpr float kMinUnit = 0x1p-64f;
  if (!are_short) scales = Vec(Bits(scales) & ~kSignBit) < kMinUnit ? splat(kMinUnit) : scales;
  const Vec ratio = units / scales;
  units = scales;
  return ratio;
}

// A block's start assumes the usual zero point. This times the start makes up for a group's own.
template <class P>
FD_INLINE Vec zero_factors(const Groups& groups, size_t at) {
  const Ints excess = load_widened<uint8_t>(groups.zeros + at) - P::kZero;
  return __builtin_convertvector(excess, Vec) * (1.f / P::kZero);
}

// Continues some chains through one block: converts their units by `ratios`, then adds the block's
// start and its products.
template <class P, int Rows, int Panels, bool Keeps = false>
FD_INLINE void add_float_block(Vec (&totals)[Rows][2 * Panels], const Block* x,
                               const Groups& groups, PanelCursor<Panels>& panels,
                               Vec (&ratios)[2 * Panels], Vec* kept = nullptr) {
  FD_UNROLL
  for (int v = 0; v < 2 * Panels; ++v) {
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) scale_and_add(totals[r][v], ratios[v], splat(x[r].start));
  }
  if (groups.zeros) {
    FD_UNROLL
    for (int v = 0; v < 2 * Panels; ++v) {
      const Vec factors = zero_factors<P>(groups, panels.scale_at(v));
      FD_UNROLL
      for (int r = 0; r < Rows; ++r)
        add_product<kInOrder>(totals[r][v], factors, splat(x[r].start));
    }
  }
  add_block<P, Rows, Panels, Keeps>(totals, x, panels, kept);
}

template <class P, int Rows, int Panels>
__attribute__((noinline)) void quantized_tile(const Matrix& m, const Block* x, float* out,
                                              int panel, int gap, Prefetch ahead) {
  const Groups groups = m.groups;
  PanelCursor<Panels> panels(m, panel, gap, ahead);
  Vec totals[Rows][2 * Panels], units[2 * Panels] = {};
  FD_UNROLL
  for (int i = 0; i < 2 * Panels * Rows; ++i) totals[i % Rows][i / Rows] = Vec{};
  for (int k = 0, end = groups.width(), inputs_of_group = 0; k < end; k += kBlock, x += Rows) {
    Vec scales[2 * Panels];
    panels.template load_group<P>(groups, scales);
    keep_in_memory(units);
    FD_UNROLL
    for (int v = 0; v < 2 * Panels; ++v)
      scales[v] = change_units(units[v], scales[v], groups.short_scales);
    add_float_block<P, Rows, Panels>(totals, x, groups, panels, scales);
    if ((inputs_of_group += kBlock) == groups.size) inputs_of_group = 0, panels.scale += kPanel;
  }
  FD_UNROLL
  for (int i = 0; i < 2 * Panels * Rows; ++i) {
    const int r = i % Rows, v = i / Rows;
    store_outputs(m, totals[r][v] * units[v], panels.column(v), out + size_t(r) * m.outputs);
  }
}

// Some blocks of one panel with their codes as floats, for many rows to share in the L1 cache.
struct Slab {
  static constexpr int kBlocks = (16 << 10) / (kBlock * kPanel * 4);
  Vec codes[kBlocks][kBlock][2], ratios[kBlocks][2], zero_factors[kBlocks][2];
  Vec units[2];  // Those of its last block.
  int blocks;
  bool has_zeros;
};

// Fills a slab, and meanwhile continues the chains of the first rows, which `totals` holds. Their
// multiply-adds leave time to spare for the conversion.
template <class P, int Rows>
__attribute__((noinline)) void fill_slab(const Groups groups, PanelCursor<1>& cursor, Range blocks,
                                         Slab& slab, const Block* x, Vec* totals) {
  PanelCursor<1> panel = cursor;
  Vec sums[Rows][2];
  FD_UNROLL
  for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] = totals[i];
  for (int b = 0; b < blocks.size(); ++b, x += Rows) {
    Vec scales[2];
    panel.scale = cursor.scale + (blocks.begin + b) * kBlock / groups.size * kPanel;
    panel.load_group<P>(groups, scales);
    FD_UNROLL
    for (int v = 0; v < 2; ++v) {
      slab.ratios[b][v] = change_units(slab.units[v], scales[v], groups.short_scales);
      if (groups.zeros) slab.zero_factors[b][v] = zero_factors<P>(groups, panel.scale_at(v));
    }
    add_float_block<P, Rows, 1, true>(sums, x, groups, panel, slab.ratios[b], slab.codes[b][0]);
  }
  FD_UNROLL
  for (int i = 0; i < 2 * Rows; ++i) totals[i] = sums[i / 2][i % 2];
  slab.blocks = blocks.size(), slab.has_zeros = groups.zeros;
  cursor.word = panel.word, cursor.ahead = panel.ahead;
}

// Continues the chains of some rows, which `totals` holds, through a slab.
template <int Rows>
__attribute__((noinline)) void slab_tile(const Slab& slab, const Block* x, Vec* totals) {
  constexpr int kAtOnce = 8;
  Vec sums[Rows][2];
  const auto add_term = [&](Vec low, Vec high, const float* term) __attribute__((always_inline)) {
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec input = splat(term[r * sizeof *x / 4]);
      add_product<kInOrder>(sums[r][0], low, input);
      add_product<kInOrder>(sums[r][1], high, input);
    }
  };
  FD_UNROLL
  for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] = totals[i];
  for (int b = 0; b < slab.blocks; ++b, x += Rows) {
    FD_UNROLL
    for (int i = 0; i < 2 * Rows; ++i)
      scale_and_add(sums[i / 2][i % 2], slab.ratios[b][i % 2], splat(x[i / 2].start));
    if (slab.has_zeros) add_term(slab.zero_factors[b][0], slab.zero_factors[b][1], &x->start);
    for (int first = 0; first < kBlock; first += kAtOnce) {
      const Vec* codes = slab.codes[b][first];
      FD_UNROLL
      for (int k = 0; k < kAtOnce; ++k)
        add_term(codes[2 * k], codes[2 * k + 1], x->inputs + first + k);
    }
  }
  FD_UNROLL
  for (int i = 0; i < 2 * Rows; ++i) totals[i] = sums[i / 2][i % 2];
}

}  // namespace fd::FD_VARIANT
