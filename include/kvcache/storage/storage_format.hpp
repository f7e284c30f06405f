#pragma once

#include <concepts>
#include <type_traits>

namespace kvcache {

/// How one value is stored: as a `code`, which converts to the float that it stands for.
template <class Format>
concept storage_format = std::is_trivially_copyable_v<typename Format::code> &&
                         16 % sizeof(typename Format::code) == 0 && requires(float value, typename Format::code code) {
                           { Format::encode(value) } -> std::same_as<typename Format::code>;
                           static_cast<float>(code);
                         };

/// A format whose codes share one float scale for each token and head. The scale maps the largest
/// magnitude to `largest_code`, and `encode` gets values already divided by it.
template <class Format>
concept scaled_format = storage_format<Format> && requires {
  { Format::largest_code } -> std::convertible_to<float>;
};

}  // namespace kvcache
