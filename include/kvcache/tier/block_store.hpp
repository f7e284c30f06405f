#pragma once

#include <array>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#ifndef __cpp_exceptions
#error "kvcache's tiers need exceptions, since a damaged file or a failing store must not abort the program"
#endif

namespace kvcache {

/// A store or a stored record failed. The message says which, and why.
class store_error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

using block_digest = std::array<std::byte, 32>;

/// Whether the value with this digest may be dropped to make room.
using store_veto = std::function<bool(const block_digest& victim)>;

struct store_key {
  block_digest digest{};
  /// For `put`: how long the value lives, or 0 for no limit. For `contains`: if the value has a time limit, the store
  /// extends it to at least this long from now.
  std::chrono::milliseconds time_to_live{};
  std::size_t most_bytes = SIZE_MAX;  ///< The older name of `max_bytes`. The tiers set both, and the greater counts.
  /// For `put`, optional: a full store may call this for each value that it would evict. If a call returns false, the
  /// store skips the new value and reports no error. This keeps the later blocks of a prefix that is larger than the
  /// store from evicting its first blocks.
  store_veto may_displace{};
  /// For `get`: a store may cut a longer value to this size, rather than read it all.
  std::size_t max_bytes = most_bytes;
};

struct store_value {
  store_key key;
  std::shared_ptr<const std::vector<std::byte>> bytes;
};

/// Called exactly once, when a store has finished a call. `error` is empty on success, and otherwise says why some or
/// all of the call failed. A missing key is not an error.
using store_done = std::function<void(const std::string& error)>;
/// Called for each key that the store has, with the key's index in the request.
using store_found = std::function<void(std::size_t index)>;
/// Receives the value of the key at `index`. `bytes` is valid only during the call. Returns false if the value is
/// damaged, and the store should then delete it.
using store_reader = std::function<bool(std::size_t index, std::span<const std::byte> bytes)>;

/// An asynchronous key-value store whose keys are digests. Each call returns at once, and may come from any thread. The
/// callbacks run on any thread, one at a time, and do not throw. A value is stored completely or not at all. For the
/// store's eviction order, `put` and `contains` count as uses of their keys, in the order given.
///
/// A store that cannot corrupt a value may declare `static constexpr bool is_trusted = true`. The checksums of its
/// values are then not verified.
template <class Store>
concept block_store = std::move_constructible<Store> &&
                      requires(Store store, std::vector<store_key> keys, std::vector<store_value> values) {
                        { store.name() } -> std::convertible_to<std::string>;
                        store.put(std::move(values), store_done());
                        store.get(std::move(keys), store_reader(), store_done());
                        store.contains(std::move(keys), store_found(), store_done());
                      };

namespace detail {

[[nodiscard]] inline std::string hex_of(const block_digest& digest) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text(2 * digest.size(), '0');
  for (std::size_t index = 0; index < digest.size(); ++index) {
    text[2 * index] = digits[std::to_integer<std::size_t>(digest[index]) / 16];
    text[2 * index + 1] = digits[std::to_integer<std::size_t>(digest[index]) % 16];
  }
  return text;
}

}  // namespace detail
}  // namespace kvcache
