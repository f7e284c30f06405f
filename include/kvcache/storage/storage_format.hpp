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

/// An element format whose codes share one scale for each token and head. The scale maps the head's largest magnitude
/// to at most `largest_code`, and `encode` receives values that are already divided by the scale. With 4 bits, the
/// scale's sign is chosen so that the value of largest magnitude gets a negative code, and positive codes stop at 7.
template <class Format>
concept scaled_format = element_format<Format> && requires {
  { Format::largest_code } -> std::convertible_to<float>;
};

/// Stores each group of `channels` adjacent values of a token and head as one `code`, as ggml's block formats do. If
/// the head size is not a multiple of `channels`, the last group is padded with zeros.
template <class Format>
concept grouped_format = std::is_trivially_copyable_v<typename Format::code> &&
                         requires(float (&values)[std::size_t{Format::channels}], typename Format::code code) {
                           { Format::encode(values) } -> std::same_as<typename Format::code>;
                           Format::decode(code, values);
                         };

template <class Format>
concept storage_format = element_format<Format> || grouped_format<Format>;

namespace detail {

/// A key format with a scale (`step`) and an offset (`centre`) for each channel of a block: a code stands for code ×
/// step + centre. Per-channel scales suit keys, whose outliers sit in a few channels, but can be computed only from a
/// whole block. So a block's keys are first *staged*, which means kept in f16, and are quantized when the block's last
/// token is written.
template <class Format>
concept staged_format = element_format<Format> && sizeof(typename Format::step) == sizeof(typename Format::centre);

template <class Format>
concept nibble_format = element_format<Format> && Format::bits == 4;

inline constexpr int scaled_group_channels = 32;

/// The byte layout of ggml's q8_0 and q4_0: an f16 scale, and then a code of `Bits` bits for each of 32 channels. 8-bit
/// codes are signed. 4-bit codes are stored plus 8, with channels 0 to 15 in the low nibbles and 16 to 31 in the high.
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

/// The format in which `Format` stores keys: its nested `key_format` if it has one, and otherwise `Format` itself.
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
