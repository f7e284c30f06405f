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

namespace kvcache {

/// A store or a stored record failed. The message says which, and why.
class store_error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

using block_digest = std::array<std::byte, 32>;

struct store_key {
  block_digest digest{};
  /// For `put`: how long the value lives, or 0 for no limit. For `contains`: a value with a limit lives at least
  /// this much longer.
  std::chrono::milliseconds time_to_live{};
  /// For `get`: a store may cut a longer value to this size, rather than read it all.
  std::size_t most_bytes = SIZE_MAX;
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
  std::string text;
  for (const std::byte byte : digest)
    text += {digits[std::to_integer<std::size_t>(byte) / 16], digits[std::to_integer<std::size_t>(byte) % 16]};
  return text;
}

}  // namespace detail
}  // namespace kvcache
