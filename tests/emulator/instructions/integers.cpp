// Arithmetic on integers, which wraps around.

#include <algorithm>
#include <type_traits>

#include "emulator/instructions/lanewise.hpp"

namespace emulator {
namespace {

/// The type with twice the bits of T, and its sign.
template <class T, class Signed = std::conditional_t<sizeof(T) == 4, s64, __int128_t>,
          class Unsigned = std::conditional_t<sizeof(T) == 4, u64, __uint128_t>>
using doubled = std::conditional_t<std::is_signed_v<T>, std::conditional_t<sizeof(T) == 2, s32, Signed>,
                                   std::conditional_t<sizeof(T) == 2, u32, Unsigned>>;

/// `mul`, or with an addend `mad`.
template <class T, class Product>
action multiply(statement& from, Product product) {
  using result = decltype(product(T(), T()));
  if (from.opcode() == "mul") return lanewise<T, T>(from, product);
  return lanewise<T, T, result>(from, [=](T a, T b, result c) { return static_cast<result>(product(a, b) + c); });
}

template <class T>
action decode_product(statement& from) {
  using wide = doubled<T>;
  if (from.take("lo")) return multiply<T>(from, [](T a, T b) { return static_cast<T>(a * b); });
  if (from.take("hi")) return multiply<T>(from, [](T a, T b) { return static_cast<T>(wide{a} * b >> 8 * sizeof(T)); });
  if constexpr (sizeof(T) < 8) {
    if (from.take("wide")) return multiply<T>(from, [](T a, T b) { return static_cast<wide>(wide{a} * b); });
  }
  fail("unknown form of ", from.opcode());
}

/// A GPU does not trap where the host would. A division by zero gives all ones.
template <class T>
T divide(T a, T b, bool wants_remainder) {
  if (b == 0) return static_cast<T>(-1);
  if (std::is_signed_v<T> && b == static_cast<T>(-1)) return wants_remainder ? T{0} : static_cast<T>(-a);
  return static_cast<T>(wants_remainder ? a % b : a / b);
}

template <class T>
action decode_arithmetic(statement& from) {
  const std::string_view opcode = from.opcode();
  if (opcode == "add") return lanewise<T, T>(from, [](T a, T b) { return static_cast<T>(a + b); });
  if (opcode == "sub") return lanewise<T, T>(from, [](T a, T b) { return static_cast<T>(a - b); });
  if (opcode == "mul" || opcode == "mad") return decode_product<T>(from);
  if (opcode == "div" || opcode == "rem")
    return lanewise<T, T>(from,
                          [wants_remainder = opcode == "rem"](T a, T b) { return divide(a, b, wants_remainder); });
  if (opcode == "min") return lanewise<T, T>(from, [](T a, T b) { return std::min(a, b); });
  if (opcode == "max") return lanewise<T, T>(from, [](T a, T b) { return std::max(a, b); });
  if constexpr (std::is_signed_v<T>) {
    if (opcode == "neg") return lanewise<T>(from, [](T a) { return static_cast<T>(-a); });
    if (opcode == "abs") return lanewise<T>(from, [](T a) { return static_cast<T>(a < 0 ? -a : a); });
  }
  fail("unknown opcode ", opcode, " for integers");
}

/// c, and the dot product of two words of four bytes.
action decode_dot_product(statement& from) {
  const s32 a_mask = from.take_type().is_signed() ? -1 : 0xFF;
  const s32 b_mask = from.take_type().is_signed() ? -1 : 0xFF;
  return lanewise<s32, s32, s32>(from, [=](s32 a, s32 b, s32 c) {
    for (int shift = 0; shift < 32; shift += 8) c += (a << shift >> 24 & a_mask) * (b << shift >> 24 & b_mask);
    return c;
  });
}

}  // namespace

action decode_integer(statement& from) {
  const std::optional<data_type> type = from.peek_type();
  if (!type || !type->is_integer()) return {};
  if (from.opcode() == "dp4a") return decode_dot_product(from);
  return with_integer(from.take_type(), [&]<class T>(T) { return decode_arithmetic<T>(from); });
}

}  // namespace emulator
