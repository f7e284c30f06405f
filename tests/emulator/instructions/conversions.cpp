// `cvt`, between integers and floats of every size.

#include <algorithm>
#include <limits>

#include "emulator/instructions/lanewise.hpp"
#include "emulator/instructions/numbers.hpp"

namespace emulator {
namespace {

/// The range of an integer type. The top of u64 is cut to that of s64.
struct limits {
  explicit limits(data_type type)
      : most(std::numeric_limits<s64>::max() >> (64 - std::min(64U, type.bits + (type.is_signed() ? 0 : 1)))),
        least(type.is_signed() ? -most - 1 : 0) {}

  s64 most;
  s64 least;
};

template <class From>
action integer_to_integer(statement& from, data_type to) {
  if (from.take("sat")) {
    return lanewise<From>(from, [range = limits(to)](From a) {
      return std::cmp_greater(a, range.most) ? range.most : std::max(static_cast<s64>(a), range.least);
    });
  }
  if (to.bits == 64) return lanewise<From>(from, [](From a) { return a; });
  return lanewise<From>(from, [spare = 32 - to.bits, kept = to.is_signed() ? -1 : limits(to).most](From a) {
    return s64{static_cast<s32>(a) << spare >> spare} & kept;
  });
}

/// `cvt.pack.sat`: a and b become the low two bytes, below those of c.
action pack_integers(statement& from) {
  from.require("sat");
  const data_type to = from.take_type();
  if (to.bits != 8) fail("unknown type for cvt.pack");
  from.require("s32");
  from.require("b32");
  return lanewise<s32, s32, u32>(from, [range = limits(to)](s32 a, s32 b, u32 c) {
    const auto byte = [&](s64 value) { return static_cast<u32>(std::clamp(value, range.least, range.most)) & 0xFFU; };
    return c << 16U | byte(a) << 8U | byte(b);
  });
}

template <class From>
action integer_to_float(statement& from, data_type to) {
  if (to.kind == family::f16 && from.take("rn"))
    return lanewise<From>(from, [](From a) { return f16::narrow(static_cast<float>(a)); });
  if (to.kind != family::real) fail("unknown type for cvt from an integer");
  if (to.bits == 64) return with_rounding(from, lanewise<From>(from, [](From a) { return static_cast<double>(a); }));
  return with_rounding(from, lanewise<From>(from, [](From a) { return static_cast<float>(a); }));
}

/// Makes `decode(round)` round to whole numbers as `name` says.
template <class Decode>
action with_whole_rounding(std::string_view name, Decode decode) {
  if (name == "rni") return decode([](auto a) { return std::nearbyint(a); });
  if (name == "rzi") return decode([](auto a) { return std::trunc(a); });
  if (name == "rmi") return decode([](auto a) { return std::floor(a); });
  return decode([](auto a) { return std::ceil(a); });
}

/// It saturates. NaN becomes 0, or from or to 64 bits the integer with only its top bit set.
s64 whole_to_integer(double whole, data_type to, unsigned from_bits) {
  const limits range(to);
  if (std::isnan(whole)) {
    if (to.bits != 64 && from_bits != 64) return 0;
    return to.is_signed() ? range.least : s64{1} << (to.bits - 1);
  }
  if (to.bits == 64 && !to.is_signed() && whole >= 0x1p63)
    return whole >= 0x1p64 ? -1 : static_cast<s64>(static_cast<u64>(whole));
  if (whole >= static_cast<double>(range.most)) return range.most;
  return whole <= static_cast<double>(range.least) ? range.least : static_cast<s64>(whole);
}

template <class Format>
action narrow_floats(statement& from, data_type to) {
  const u32 step_back = from.take("rz") ? 1 : 0;
  if (step_back == 0) from.require("rn");
  const auto narrow = [=](float a) {
    const u32 nearest = Format::narrow(a);
    return nearest - (std::fabs(Format::widen(nearest)) > std::fabs(a) ? step_back : 0);
  };
  if (!to.is_pair()) return lanewise<float>(from, narrow);
  return lanewise<float, float>(from, [=](float high, float low) { return narrow(high) << 16U | narrow(low); });
}

/// `widen` turns the source register, read as `From`, into a float or a double.
template <class From, class Widen>
action float_to_any(statement& from, data_type to, Widen widen) {
  using real = decltype(widen(From()));
  const bool flushes = from.take("ftz");
  const float_rules<real> rules(flushes, from.take("sat"));
  const auto read = [=](From a) { return rules.operand(widen(a)); };

  if (const std::string_view name = from.take_any({"rni", "rzi", "rmi", "rpi"}); !name.empty()) {
    return with_whole_rounding(name, [&](auto round) {
      if (to.is_integer())
        return lanewise<From>(from, [=](From a) { return whole_to_integer(round(read(a)), to, 8 * sizeof(From)); });
      if (to.kind != family::real) fail("unknown type for cvt.", name);
      return lanewise<From>(from, [=](From a) { return rules.result(round(read(a))); });
    });
  }
  if (to.kind != family::real) fail("unknown pair of types for cvt");
  if (to.bits == 64) return lanewise<From>(from, [=](From a) { return double{rules.result(read(a))}; });
  return with_rounding(from, lanewise<From>(from, [=](From a) { return static_cast<float>(rules.result(read(a))); }));
}

}  // namespace

action decode_conversion(statement& from) {
  if (from.opcode() != "cvt") return {};
  if (from.take("pack")) return pack_integers(from);
  const data_type to = from.take_type();
  const data_type source = from.take_type();
  if (source.is_integer()) {
    return with_integer<8>(source, [&]<class From>(From) {
      return to.is_integer() ? integer_to_integer<From>(from, to) : integer_to_float<From>(from, to);
    });
  }
  if (source.kind == family::f16) return float_to_any<u32>(from, to, [](u32 a) { return f16::widen(a); });
  if (source.kind == family::bf16) return float_to_any<u32>(from, to, [](u32 a) { return bf16::widen(a); });
  if (source.bits == 64) return float_to_any<double>(from, to, [](double a) { return a; });
  if (to.kind == family::f16) return narrow_floats<f16>(from, to);
  if (to.kind == family::bf16) return narrow_floats<bf16>(from, to);
  return float_to_any<float>(from, to, [](float a) { return a; });
}

}  // namespace emulator
