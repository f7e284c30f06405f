#pragma once

#include <cstdint>

#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/manager/requests.hpp"
#include "kvcache/prefix/detail/prefix_hash.hpp"

namespace kvcache::detail {

/// Remembers why blocks left the cache, for about as long as the pool takes to fill twice. Only a request with the
/// same salt and adapter can see an entry.
class removal_log {
 public:
  /// `entries` is a power of two.
  explicit removal_log(std::int64_t entries) : entries_(entries) {}

  void note(std::uint64_t scope, std::uint64_t hash, miss_reason reason) noexcept {
    entries_[place_of(hash)] = {scope, (hash & ~reason_bits) | static_cast<std::uint64_t>(reason)};
  }

  /// Why the prompt's block at `position`, which follows the hash `parent`, has only `cached` tokens in the cache.
  [[nodiscard]] miss_reason find(const prompt_ref& prompt, std::int32_t position, std::int32_t block_size,
                                 std::uint64_t parent, std::int32_t cached) const noexcept {
    const std::uint64_t scope = hash_of(prompt.scope);
    miss_reason reason = miss_reason::none;
    for (std::int32_t tokens = prompt.block_at(position, block_size).size();
         tokens > cached && reason == miss_reason::none; --tokens)
      reason = find(scope, hash_of(parent, prompt.block_at(position, tokens)));
    // The block's own entry may have been overwritten. A later block's entry shows that it was cached too.
    for (int later = 0; later < 8 && reason == miss_reason::none; ++later, position += block_size) {
      const block_key key = prompt.block_at(position, block_size);
      if (key.size() < block_size) break;
      parent = hash_of(parent, key);
      reason = find(scope, parent);
    }
    return reason;
  }

 private:
  static constexpr std::uint64_t reason_bits = 7;

  struct entry {
    std::uint64_t scope;
    std::uint64_t hash_and_reason;
  };

  [[nodiscard]] std::int64_t place_of(std::uint64_t hash) const noexcept {
    return static_cast<std::int64_t>(hash >> 8U) & (entries_.size() - 1);
  }

  [[nodiscard]] miss_reason find(std::uint64_t scope, std::uint64_t hash) const noexcept {
    const entry found = entries_[place_of(hash)];
    const bool is_it = found.scope == scope && (found.hash_and_reason ^ hash) <= reason_bits;
    return is_it ? static_cast<miss_reason>(found.hash_and_reason & reason_bits) : miss_reason::none;
  }

  fixed_array<entry> entries_;
};

}  // namespace kvcache::detail
