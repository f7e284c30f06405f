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
  /// For `put`: how long the value lives, or 0 for no limit. For `contains`: a value with a limit lives at least
  /// this much longer.
  std::chrono::milliseconds time_to_live{};
  /// For `get`: a store may cut a longer value to this size, rather than read it all.
  union {
    std::size_t max_bytes = SIZE_MAX;
    std::size_t most_bytes;  ///< Its older name.
  };
  /// For `put`: if it is set, a full store may ask it, and leave this value out at the first no. That is no error: it
  /// is how a prefix larger than the store keeps its head.
  store_veto may_displace{};
};

struct store_value {
  store_key key;
  std::shared_ptr<const std::vector<std::byte>> bytes;
};

/// Ends a call, exactly once. `error` is empty, or says why some of the call failed. A miss is no error.
using store_done = std::function<void(const std::string& error)>;
/// Tells of a key that is there, by its index.
using store_found = std::function<void(std::size_t index)>;
/// Borrows a key's value. False means that it is damaged, and that the store should drop it.
using store_reader = std::function<bool(std::size_t index, std::span<const std::byte> bytes)>;

/// Somewhere to keep values by their digests. Each call returns at once, and may come from any thread. Its callbacks
/// run on any thread, one at a time, and do not throw. A value is there whole or not at all, and `put` and `contains`
/// count as uses of the keys, in their order.
///
/// A store that cannot damage a value has `static constexpr bool is_trusted = true`, and is spared the checksum.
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
