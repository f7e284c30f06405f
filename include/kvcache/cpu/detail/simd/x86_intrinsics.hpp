#pragma once

#include "kvcache/core/detail/compiler.hpp"

#ifdef KVCACHE_X86_64

#include <immintrin.h>

// The immintrin.h of an older clang-cl declares only the instructions that the whole build may use.
#if defined(_MSC_VER) && defined(__clang__)
// clang-format off
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#include <avx512fintrin.h>
#include <avx512bwintrin.h>
#include <avx512vnniintrin.h>
#include <avx512bf16intrin.h>
// clang-format on
#endif

#endif
