#pragma once

#include <kvcache/interop/ggml.hpp>

namespace formats {

using kvcache::q4_0;
using kvcache::q8_0;

}  // namespace formats
