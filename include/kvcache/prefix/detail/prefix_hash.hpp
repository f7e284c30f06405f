#pragma once

#include <cstdint>
#include <string_view>

#include "kvcache/prefix/block_key.hpp"

// A hash that identifies a prefix in cache events and in an eviction policy's history. It is the same in every process.
// Prefix lookup compares tokens and never uses this hash, so a collision cannot cause a false hit.

namespace kvcache::detail {

[[nodiscard]] constexpr std::uint64_t hashed(std::uint64_t hash, std::uint64_t word) noexcept {
  hash = (hash ^ word) * 0x9E37'79B9'7F4A'7C15U;
  return (hash ^ (hash >> 32U)) + 1;
}

[[nodiscard]] constexpr std::uint64_t hashed(std::uint64_t hash, std::string_view text) noexcept {
  for (const char byte : text) hash = hashed(hash, static_cast<unsigned char>(byte));
  return hashed(hash, text.size() + 256);
}

[[nodiscard]] inline std::uint64_t hash_of(scope_ref scope) noexcept {
  return hashed(hashed(0, std::get<0>(scope)), std::get<1>(scope));
}

[[nodiscard]] inline std::uint64_t hash_of(std::uint64_t parent, const block_key& key) noexcept {
  const auto word = [](std::int32_t low, std::int32_t high) {
    return std::uint64_t{static_cast<std::uint32_t>(high)} << 32U | static_cast<std::uint32_t>(low);
  };
  std::uint64_t hash = parent;
  for (std::size_t i = 0; i < key.tokens.size(); i += 2)
    hash = hashed(hash, word(key.tokens[i], i + 1 < key.tokens.size() ? key.tokens[i + 1] : 0));
  for (const media_range& range : key.media) hash = hashed(hashed(hash, word(range.begin, range.end)), range.digest);
  return hashed(hash, key.tokens.size());
}

}  // namespace kvcache::detail
