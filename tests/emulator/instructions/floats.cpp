// Arithmetic on floats. An approximate instruction gives the host's result, which is within its bound of error.

#include "emulator/instructions/lanewise.hpp"
#include "emulator/instructions/numbers.hpp"

namespace emulator {
namespace {

/// A NaN loses to a number, and -0 is less than +0.
template <class T>
T least(T a, T b) {
  const T tied = std::copysign(T{1}, a) < 0 ? a : b;
  const T ordered = a < b ? a : b;
  const T either = a == b ? tied : ordered;
  return std::isnan(b) ? a : either;
}

/// The opcodes that every float type has. `unary` and `binary` make an action from a function of values.
template <class T, class Unary, class Binary>
action decode_common(statement& from, Unary unary, Binary binary) {
  const std::string_view opcode = from.opcode();
  if (opcode == "neg") return unary([](T a) { return -a; });
  if (opcode == "abs") return unary([](T a) { return std::fabs(a); });
  if (opcode == "ex2" && from.take("approx")) return unary([](T a) { return std::exp2(a); });
  if (opcode == "tanh" && from.take("approx")) return unary([](T a) { return std::tanh(a); });
  if (opcode != "min" && opcode != "max") return {};
  const T sign = opcode == "min" ? 1 : -1;
  if (from.take("NaN"))
    return binary([=](T a, T b) { return std::isunordered(a, b) ? a + b : sign * least(sign * a, sign * b); });
  return binary([=](T a, T b) { return sign * least(sign * a, sign * b); });
}

template <class T>
action decode_real(statement& from) {
  const float_rules<T> rules(from.take("ftz"), from.take("sat"));
  const auto ruled = [=](auto function) {
    return [=](auto... values) { return rules.result(function(rules.operand(values)...)); };
  };
  const auto unary = [&](auto function) { return lanewise<T>(from, ruled(function)); };
  const auto binary = [&](auto function) { return lanewise<T, T>(from, ruled(function)); };

  const std::string_view opcode = from.opcode();
  if (opcode == "add") return with_rounding(from, binary([](T a, T b) { return a + b; }));
  if (opcode == "sub") return with_rounding(from, binary([](T a, T b) { return a - b; }));
  if (opcode == "mul") return with_rounding(from, binary([](T a, T b) { return a * b; }));
  if (opcode == "fma" || opcode == "mad")
    return with_rounding(from, lanewise<T, T, T>(from, ruled([](T a, T b, T c) { return std::fma(a, b, c); })));
  if (opcode == "copysign") return lanewise<T, T>(from, [](T a, T b) { return std::copysign(b, a); });
  if (action common = decode_common<T>(from, unary, binary)) return common;

  from.take_any({"approx", "full"});
  if (opcode == "div") return with_rounding(from, binary([](T a, T b) { return a / b; }));
  if (opcode == "rcp") return with_rounding(from, unary([](T a) { return 1 / a; }));
  if (opcode == "sqrt") return with_rounding(from, unary([](T a) { return std::sqrt(a); }));
  if (opcode == "rsqrt") return unary([](T a) { return 1 / std::sqrt(a); });
  if (opcode == "lg2") return unary([](T a) { return std::log2(a); });
  if (opcode == "sin") return unary([](T a) { return std::sin(a); });
  if (opcode == "cos") return unary([](T a) { return std::cos(a); });
  fail("unknown opcode ", opcode, " for floats");
}

/// A lone 16-bit value is treated as a pair, since nothing reads the upper half of its register.
template <class Format>
action decode_halves(statement& from) {
  const auto paired = [](auto function) {
    return [=](auto... words) {
      return Format::narrow(function(Format::widen(words)...)) |
             Format::narrow(function(Format::widen(words >> 16U)...)) << 16U;
    };
  };
  const auto unary = [&](auto function) { return lanewise<u32>(from, paired(function)); };
  const auto binary = [&](auto function) { return lanewise<u32, u32>(from, paired(function)); };
  if (action common = decode_common<float>(from, unary, binary)) return common;

  // A product of two halves is exact in a float.
  const std::string_view opcode = from.opcode();
  from.take("rn");
  if (opcode == "add") return binary([](float a, float b) { return add_rounding_to_odd(a, b); });
  if (opcode == "sub") return binary([](float a, float b) { return add_rounding_to_odd(a, -b); });
  if (opcode == "mul") return binary([](float a, float b) { return a * b; });
  if (opcode != "fma") fail("unknown opcode ", opcode, " for 16-bit floats");
  return lanewise<u32, u32, u32>(from, paired([](float a, float b, float c) { return add_rounding_to_odd(a * b, c); }));
}

}  // namespace

action decode_float(statement& from) {
  const std::optional<data_type> type = from.peek_type();
  if (!type || type->kind < family::real) return {};
  from.take_type();
  if (type->kind == family::f16) return decode_halves<f16>(from);
  if (type->kind == family::bf16) return decode_halves<bf16>(from);
  return type->bits == 32 ? decode_real<float>(from) : decode_real<double>(from);
}

}  // namespace emulator
