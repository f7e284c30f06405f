#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/model_shape.hpp"
#include "kvcache/manager/requests.hpp"
#include "kvcache/prefix/detail/prefix_hash.hpp"

namespace kvcache {

/// Tells a router that a full block entered or left the prefix cache.
struct cache_event {
  enum kind_type : std::uint8_t { stored, removed };

  kind_type kind;
  std::uint64_t hash;    ///< As in `prefix_hashes`.
  std::uint64_t parent;  ///< The hash of the block before it, or 0 for a prompt's first.

  friend bool operator==(const cache_event&, const cache_event&) = default;
};

/// The hash of each full block of a prompt, as a cache's events name them. It needs no cache.
[[nodiscard]] inline std::vector<std::uint64_t> prefix_hashes(std::span<const token_id> prompt, int block_size,
                                                              const request_options& options = {}) {
  detail::validate_block_size(block_size);
  detail::require_between("a prompt's tokens", prompt.size(), 0, detail::longest_sequence);
  const detail::prompt_ref whole = detail::prompt_of(prompt, options);
  std::vector<std::uint64_t> hashes(prompt.size() / static_cast<std::size_t>(block_size));
  std::uint64_t last = detail::hash_of(whole.scope);
  for (std::int32_t position = 0; std::uint64_t& hash : hashes) {
    hash = last = detail::hash_of(last, whole.block_at(position, block_size));
    position += block_size;
  }
  return hashes;
}

namespace detail {

/// Holds events until a router takes them. Once it is full, it only counts those that it loses.
class event_queue {
 public:
  explicit event_queue(std::size_t capacity) : capacity_(capacity) { events_.reserve(capacity); }

  [[nodiscard]] bool is_on() const noexcept { return capacity_ != 0; }
  [[nodiscard]] std::uint64_t lost() const noexcept { return lost_; }

  void push(const cache_event& event) noexcept {
    lost_ += events_.size() == capacity_ ? 1U : 0U;
    if (events_.size() < capacity_) events_.push_back(event);
  }

  /// False if any were lost since the last call.
  [[nodiscard]] bool take(std::vector<cache_event>& events) {
    events = events_;
    events_.clear();
    return std::exchange(reported_, lost_) == lost_;
  }

 private:
  std::vector<cache_event> events_;
  std::size_t capacity_;
  std::uint64_t lost_ = 0;
  std::uint64_t reported_ = 0;
};

}  // namespace detail
}  // namespace kvcache
