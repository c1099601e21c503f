// Compiled once per instruction set, with FD_VARIANT naming it. FD_AVX2, FD_AVX512 and FD_DOT say
// which instructions it has beyond the baseline's.
//
// The instruction set is switched on by a pragma below the standard headers, and not by a compiler
// flag. Otherwise the linker could pick an AVX-512 copy of, say, std::sort for every caller.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#if !defined(__clang__)  // GCC 12 finds fault with its own AVX-512 header.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FD_TEXT_(...) #__VA_ARGS__
#define FD_TEXT(...) FD_TEXT_(__VA_ARGS__)

// FD_DOT adds an instruction that sums four products of bytes.
#if defined(FD_AVX512) && defined(FD_DOT)
#define FD_TARGET "avx512vnni,avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c"
#elif defined(FD_DOT)
#define FD_TARGET "arch=armv8.2-a+dotprod"
#elif defined(FD_AVX512)
#define FD_TARGET "avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c"
#elif defined(FD_AVX2)
#define FD_TARGET "avx2,fma,f16c"
#endif

#if defined(FD_TARGET) && defined(__clang__)
_Pragma(FD_TEXT(clang attribute push(__attribute__((target(FD_TARGET))), apply_to = function)));
#elif defined(FD_TARGET)
#pragma GCC push_options
_Pragma(FD_TEXT(GCC target(FD_TARGET)));
#endif

#include "kernels/attention.h"
#include "kernels/gguf_linear.h"
#include "kernels/integer_linear.h"
#include "kernels/latent_attention.h"
#include "kernels/linear.h"
#include "kernels/quantized_linear.h"
#include "kernels/recurrent.h"
#include "kernels/rounding.h"
#include "kernels/rows.h"
#include "kernels/sampling.h"

#if defined(FD_TARGET) && defined(__clang__)
#pragma clang attribute pop
#elif defined(FD_TARGET)
#pragma GCC pop_options
#endif

namespace fd::FD_VARIANT {

extern const Kernels kKernels = {
    .name = FD_TEXT(FD_VARIANT),
    .lanes = kLanes,
    .tile_rows = kTileRows,
    .pack = pack,
    .unpack = unpack,
    .linear = linear,
    .pack_codes = pack_codes,
    .unpack_codes = unpack_codes,
    .quantized_linear = quantized_linear,
    .pack_gguf = pack_gguf,
    .unpack_gguf = unpack_gguf,
    .gguf_linear = gguf_linear,
    .integer_linear = integer_linear,
    .round_row = round_row,
    .add = add,
    .add_scaled = add_scaled,
    .rms_norm = rms_norm,
    .gated_silu = gated_silu,
    .gated = gated,
    .activate = activate,
    .multiply = multiply,
    .offset_rms_norm = offset_rms_norm,
    .rope = rope,
    .write_slot = write_slot,
    .attend = attend,
    .attend_spans = attend_spans,
    .merge_spans = merge_spans,
    .attend_latent = attend_latent,
    .attend_latent_spans = attend_latent_spans,
    .convolve = convolve,
    .prepare_delta_row = prepare_delta_row,
    .advance_delta_head = advance_delta_head,
    .edit = edit,
    .draw = draw,
    .score = score,
};

}  // namespace fd::FD_VARIANT
