#pragma once

// What the .inl files need. It must be included before a target region opens: a shared inline function
// first seen inside one would be compiled for that instruction set, and then used by every caller.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "kvcache/core/detail/float8.hpp"
#include "kvcache/cpu/detail/kernel/dot_product.hpp"
#include "kvcache/cpu/detail/kernel/interleave.hpp"
#include "kvcache/cpu/detail/kernel/prefetcher.hpp"
#include "kvcache/cpu/detail/kernel/scalar_write.hpp"
#include "kvcache/cpu/detail/kernel/schedule.hpp"
#include "kvcache/cpu/detail/kernel/summary_tasks.hpp"
#include "kvcache/cpu/detail/kernel/tensor_heads.hpp"
#include "kvcache/cpu/detail/kernel/tile_operands.hpp"
#include "kvcache/view/attend_options.hpp"
#include "kvcache/view/layer_view.hpp"
