#pragma once

#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdint>
#include <kvcache/core/ids.hpp>
#include <numeric>
#include <vector>

#include "support/reference.hpp"

namespace test {

using Catch::Matchers::ContainsSubstring;
using tokens = std::vector<kvcache::token_id>;

/// `count` tokens that count up from `first`.
inline tokens run_of(int count, int first = 0) {
  tokens result(static_cast<std::size_t>(count));
  std::iota(result.begin(), result.end(), first);
  return result;
}

inline tokens joined(tokens front, const tokens& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

}  // namespace test
