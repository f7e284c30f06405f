#pragma once

#ifdef __NVCC__  // It warns of `#pragma GCC unroll`, which it passes on to the host compiler.
#pragma nv_diagnostic push
#pragma nv_diag_suppress 1675
#endif
#ifdef _MSC_VER  // It warns of the same pragma.
#pragma warning(push)
#pragma warning(disable : 4068)
#endif
#include "kvcache/cpu/detail/simd/avx2.hpp"
#include "kvcache/cpu/detail/simd/avx2_dots.hpp"
#include "kvcache/cpu/detail/simd/avx512.hpp"
#include "kvcache/cpu/detail/simd/avx512_dots.hpp"
#include "kvcache/cpu/detail/simd/neon.hpp"
#include "kvcache/cpu/detail/simd/neon_dots.hpp"
#include "kvcache/cpu/detail/simd/portable.hpp"
#ifdef _MSC_VER
#pragma warning(pop)
#endif
#ifdef __NVCC__
#pragma nv_diagnostic pop
#endif
