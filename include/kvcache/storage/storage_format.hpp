#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>

namespace kvcache {

/// Stores each value as a `code`, which converts to the float that it stands for. With
/// `static constexpr int bits = 4`, codes are `std::int8_t` from −8 to 7, and two share a byte.
template <class Format>
concept element_format = std::is_trivially_copyable_v<typename Format::code> &&
                         16 % sizeof(typename Format::code) == 0 && requires(float value, typename Format::code code) {
                           { Format::encode(value) } -> std::same_as<typename Format::code>;
                           static_cast<float>(code);
                         };

/// An element format whose codes share one scale for each token and head. The scale maps the largest
/// magnitude to at most `largest_code`, and `encode` gets values already divided by it. With 4 bits,
/// the scale's sign makes that code negative, and the others are at most 7.
template <class Format>
concept scaled_format = element_format<Format> && requires {
  { Format::largest_code } -> std::convertible_to<float>;
};

/// Stores each run of `channels` values of a token and head as one `code`, in any way it likes. A head's
/// last run is filled up with zeros.
template <class Format>
concept grouped_format = std::is_trivially_copyable_v<typename Format::code> &&
                         requires(float (&values)[std::size_t{Format::channels}], typename Format::code code) {
                           { Format::encode(values) } -> std::same_as<typename Format::code>;
                           Format::decode(code, values);
                         };

template <class Format>
concept storage_format = element_format<Format> || grouped_format<Format>;

namespace detail {

/// A format for keys, with a step and a centre for each channel of a block: a code stands for
/// code × step + centre. That follows keys' outlier channels, and takes the whole block to compute. So the
/// keys of a block are *staged* in f16, and quantized when its last token is written.
template <class Format>
concept staged_format = element_format<Format> && sizeof(typename Format::step) == sizeof(typename Format::centre);

template <class Format>
concept nibble_format = element_format<Format> && Format::bits == 4;

inline constexpr int scaled_group_channels = 32;

/// An f16 scale, and then a code of `Bits` bits for each of 32 channels. Bytes are signed. Codes of 4 bits are raised
/// by 8, and the low halves of the bytes hold the first 16.
template <int Bits>
struct scale_then_codes {
  static constexpr int bits = Bits;
  static constexpr int scale_bytes = 2;
  static constexpr int code_bytes = scaled_group_channels * Bits / 8;
};

/// A grouped format that says how its bytes are laid out, so that kernels can multiply them without `decode`.
template <class Format>
concept scaled_group_format =
    grouped_format<Format> &&
    std::same_as<typename Format::group_layout, scale_then_codes<Format::group_layout::bits>> &&
    sizeof(typename Format::code) == Format::group_layout::scale_bytes + Format::group_layout::code_bytes;

template <class Format>
struct for_keys {
  using type = Format;
};
template <class Format>
  requires requires { typename Format::key_format; }
struct for_keys<Format> {
  using type = typename Format::key_format;
};

}  // namespace detail
}  // namespace kvcache
