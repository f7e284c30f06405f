// Logic, shifts, and the instructions that count and move bits and bytes.

#include <algorithm>
#include <bit>
#include <type_traits>

#include "emulator/instructions/lanewise.hpp"

namespace emulator {
namespace {

template <class T>
constexpr u32 width = 8 * sizeof(T);

/// The low `count` bits, or all if there are no more.
template <class T>
T low_bits(u32 count) {
  return count >= width<T> ? ~T{0} : (T{1} << count) - 1;
}

/// `ones` is what `not` flips.
template <class T>
action decode_logic(statement& from, T ones) {
  const std::string_view opcode = from.opcode();
  if (opcode == "and") return lanewise<T, T>(from, [=](T a, T b) { return a & b & ones; });
  if (opcode == "or") return lanewise<T, T>(from, [=](T a, T b) { return (a | b) & ones; });
  if (opcode == "xor") return lanewise<T, T>(from, [=](T a, T b) { return (a ^ b) & ones; });
  return lanewise<T>(from, [=](T a) { return ~a & ones; });
}

/// A count beyond the width shifts everything out.
template <class T>
action decode_shift(statement& from) {
  if (from.opcode() == "shl")
    return lanewise<T, u32>(from, [](T a, u32 count) { return count < width<T> ? static_cast<T>(a << count) : T{0}; });
  return lanewise<T, u32>(from, [](T a, u32 count) {
    const auto shifted = static_cast<T>(a >> std::min(count, width<T> - 1));
    return count < width<T> || std::is_signed_v<T> ? shifted : T{0};
  });
}

action decode_funnel_shift(statement& from) {
  const bool is_left = from.take_any({"l", "r"}) == "l";
  const u32 count_mask = from.take_any({"wrap", "clamp"}) == "wrap" ? 31U : ~0U;
  return lanewise<u32, u32, u32>(from, [=](u32 low, u32 high, u32 count) {
    const u32 shift = std::min(count & count_mask, 32U);
    return static_cast<u32>((u64{high} << 32U | low) >> (is_left ? 32 - shift : shift));
  });
}

/// Each nibble of `choice` picks one of the eight bytes, or with its top bit set that byte's sign.
u32 permute(u32 low, u32 high, u32 choice) {
  u32 result = 0;
  for (u32 byte = 0; byte < 4; ++byte) {
    const u32 nibble = choice >> 4 * byte;
    const u32 picked = ((nibble & 4U) != 0 ? high : low) >> 8 * (nibble & 3U) & 0xFFU;
    result |= ((nibble & 8U) != 0 ? (picked >> 7U) * 0xFFU : picked) << 8 * byte;
  }
  return result;
}

/// Bit 4a + 2b + c of `table` is the result for bits a, b and c.
u32 look_up(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (u32 row = 0; row < 8; ++row)
    result |=
        -(table >> row & 1U) & ((row & 4U) != 0 ? a : ~a) & ((row & 2U) != 0 ? b : ~b) & ((row & 1U) != 0 ? c : ~c);
  return result;
}

template <class T>
T extract_field(T value, u32 first, u32 count) {
  using bits = std::make_unsigned_t<T>;
  first &= 0xFFU;
  count &= 0xFFU;
  const auto word = static_cast<bits>(value);
  const bits kept = low_bits<bits>(std::min(count, width<T> - std::min(first, width<T>)));
  const bits field = word >> std::min(first, width<T> - 1) & kept;
  const bool is_negative =
      std::is_signed_v<T> && count != 0 && (word >> std::min(first + count - 1, width<T> - 1) & 1) != 0;
  return static_cast<T>(is_negative ? field | ~kept : field);
}

template <class T>
T insert_field(T field, T into, u32 first, u32 count) {
  first &= 0xFFU;
  if (first >= width<T>) return into;
  const T taken = low_bits<T>(count & 0xFFU) << first;
  return (into & ~taken) | (field << first & taken);
}

/// The highest bit that differs from the sign.
template <class T>
action decode_find(statement& from) {
  return lanewise<T>(from, [wants_shift = from.take("shiftamt")](T a) {
    const auto zeros =
        static_cast<u32>(std::countl_zero(static_cast<std::make_unsigned_t<T>>(std::cmp_less(a, 0) ? ~a : a)));
    if (zeros == width<T>) return ~0U;
    return wants_shift ? zeros : width<T> - 1 - zeros;
  });
}

template <class T>
T reverse_bits(T value) {
  T result = 0;
  for (u32 bit = 0; bit < width<T>; ++bit) result |= (value >> bit & 1) << (width<T> - 1 - bit);
  return result;
}

template <class T>
action decode_field(statement& from) {
  const std::string_view opcode = from.opcode();
  if (opcode == "bfe") return lanewise<T, u32, u32>(from, [](auto... all) { return extract_field(all...); });
  if (opcode == "bfind") return decode_find<T>(from);
  if constexpr (std::is_unsigned_v<T>) {
    if (opcode == "bfi") return lanewise<T, T, u32, u32>(from, [](auto... all) { return insert_field(all...); });
    if (opcode == "popc") return lanewise<T>(from, [](T a) { return std::popcount(a); });
    if (opcode == "clz") return lanewise<T>(from, [](T a) { return std::countl_zero(a); });
    if (opcode == "brev") return lanewise<T>(from, [](T a) { return reverse_bits(a); });
  }
  fail("unknown type for ", opcode);
}

}  // namespace

action decode_bits(statement& from) {
  const std::string_view opcode = from.opcode();
  if (opcode == "and" || opcode == "or" || opcode == "xor" || opcode == "not") {
    const data_type type = from.take_type();
    return type.bits == 64 ? decode_logic(from, ~u64{0})
                           : decode_logic(from, type.kind == family::predicate ? 1U : ~0U);
  }
  if (opcode == "shl" || opcode == "shr")
    return with_integer(from.take_type(), [&]<class T>(T) { return decode_shift<T>(from); });
  if (opcode == "bfe" || opcode == "bfi" || opcode == "bfind" || opcode == "popc" || opcode == "clz" ||
      opcode == "brev")
    return with_integer<32>(from.take_type(), [&]<class T>(T) { return decode_field<T>(from); });

  if (opcode != "shf" && opcode != "prmt" && opcode != "lop3") return {};
  from.require("b32");
  if (opcode == "shf") return decode_funnel_shift(from);
  if (opcode == "prmt") return lanewise<u32, u32, u32>(from, [](auto... all) { return permute(all...); });
  return lanewise<u32, u32, u32, u32>(from, [](auto... all) { return look_up(all...); });
}

}  // namespace emulator
