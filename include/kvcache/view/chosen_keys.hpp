#pragma once

#include <cstdint>
#include <span>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/core/keep_rule.hpp"
#include "kvcache/core/visibility.hpp"

namespace kvcache {

/// The keys that each query reads, as an indexer chose them. `attend` reads no others, so its time follows the lists
/// and not the context. Causality, windows and masks still hide what they would.
struct chosen_keys {
  /// [token][head][count], in any order. Index i names the cache positions from i × `run_tokens` up to (i + 1) ×
  /// `run_tokens`. A negative index names none, as does one past the row's end. On the CPU a repeat counts once.
  std::span<const std::int32_t> indices{};
  int count = 0;  ///< The length of one list.
  int heads = 1;  ///< 1 if a token's heads share a list, and otherwise the number of KV heads.
  int run_tokens = 1;
};

namespace detail {

/// Validated `chosen_keys`, in the form that kernels read.
struct key_lists {
  const std::int32_t* indices = nullptr;  ///< Null if the call has no lists.
  std::int64_t tokens = 0;                ///< How many tokens have lists.
  int count = 0;
  int heads = 1;
  int run_tokens = 1;

  [[nodiscard]] KVCACHE_HOST_DEVICE bool empty() const noexcept { return indices == nullptr; }

  /// The `count` indices of a token of the batch.
  [[nodiscard]] KVCACHE_HOST_DEVICE const std::int32_t* of(std::int64_t token, int kv_head) const noexcept {
    return indices + (token * heads + (heads == 1 ? 0 : kv_head)) * count;
  }

  /// The positions that any index names, in a row of `length` tokens.
  [[nodiscard]] KVCACHE_HOST_DEVICE position_range positions(std::int32_t index, std::int32_t length) const noexcept {
    const std::int64_t begin = std::int64_t{index} * run_tokens;
    if (index < 0 || begin >= length) return {};
    return {static_cast<std::int32_t>(begin), static_cast<std::int32_t>(lesser(begin + run_tokens, length))};
  }
};

[[nodiscard]] inline key_lists check_chosen(const chosen_keys& chosen, std::int64_t tokens, int kv_heads) {
  if (chosen.indices.empty() && chosen.count == 0) return {};
  require_between("chosen.count", chosen.count, 1, INT32_MAX);
  require(chosen.heads == 1 || chosen.heads == kv_heads, "chosen.heads (", chosen.heads,
          ") must be 1 or the KV heads (", kv_heads, ")");
  require_between("chosen.run_tokens", chosen.run_tokens, 1, longest_sequence);
  const std::int64_t listed = std::ssize(chosen.indices) / (std::int64_t{chosen.heads} * chosen.count);
  require(listed >= greater(tokens, 1), "chosen.indices has ", chosen.indices.size(), " elements, too few for ",
          greater(tokens, 1), " tokens with ", chosen.heads, " lists of ", chosen.count);
  return {chosen.indices.data(), listed, chosen.count, chosen.heads, chosen.run_tokens};
}

}  // namespace detail
}  // namespace kvcache
