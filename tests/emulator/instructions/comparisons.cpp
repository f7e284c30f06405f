// `setp`, which gives a predicate, and `set`, which gives a number.

#include "emulator/instructions/lanewise.hpp"
#include "emulator/instructions/numbers.hpp"

namespace emulator {
namespace {

/// A relation is the set of these outcomes for which it holds.
enum outcome : u8 { less = 1, equal = 2, greater = 4, unordered = 8 };

u32 take_relation(statement& from) {
  static constexpr std::pair<std::string_view, u32> relations[] = {{"eq", equal},
                                                                   {"ne", less | greater},
                                                                   {"lt", less},
                                                                   {"le", less | equal},
                                                                   {"gt", greater},
                                                                   {"ge", greater | equal},
                                                                   {"lo", less},
                                                                   {"ls", less | equal},
                                                                   {"hi", greater},
                                                                   {"hs", greater | equal},
                                                                   {"equ", unordered | equal},
                                                                   {"neu", unordered | less | greater},
                                                                   {"ltu", unordered | less},
                                                                   {"leu", unordered | less | equal},
                                                                   {"gtu", unordered | greater},
                                                                   {"geu", unordered | greater | equal},
                                                                   {"num", less | equal | greater},
                                                                   {"nan", unordered}};
  for (const auto& [name, outcomes] : relations) {
    if (from.take(name)) return outcomes;
  }
  fail("unknown relation of ", from.opcode());
}

/// Gives `truth` where its relation holds, and otherwise 0.
struct comparison {
  u32 relation;
  u32 truth;

  template <class T>
  u32 operator()(T a, T b) const {
    const u32 found = (a < b ? u32{less} : 0U) | (a == b ? u32{equal} : 0U) | (a > b ? u32{greater} : 0U);
    return (relation & (found != 0 ? found : u32{unordered})) != 0 ? truth : 0U;
  }
};

u32 take_truth(statement& from) {
  if (from.opcode() == "setp") return 1;
  const data_type result = from.take_type();
  if (result.kind == family::f16) return f16::narrow(1);
  if (result.kind == family::bf16) return bf16::narrow(1);
  return result.kind == family::real ? std::bit_cast<u32>(1.0F) : ~0U;
}

action compare_halves(statement& from, comparison compare, bool is_pair) {
  if (!is_pair) return lanewise<u32, u32>(from, [=](u32 a, u32 b) { return compare(f16::widen(a), f16::widen(b)); });
  if (from.opcode() == "setp") fail("unknown type for setp");
  return lanewise<u32, u32>(from, [=](u32 a, u32 b) {
    const u32 low = compare(f16::widen(a), f16::widen(b)) & 0xFFFFU;
    return compare(f16::widen(a >> 16U), f16::widen(b >> 16U)) << 16U | low;
  });
}

}  // namespace

action decode_comparison(statement& from) {
  if (from.opcode() != "setp" && from.opcode() != "set") return {};
  const comparison compare{take_relation(from), take_truth(from)};
  const data_type type = from.take_type();
  if (type.is_integer()) return with_integer(type, [&]<class T>(T) { return lanewise<T, T>(from, compare); });
  if (type.kind == family::f16) return compare_halves(from, compare, type.is_pair());
  if (type.kind != family::real) fail("unknown type for ", from.opcode());
  if (type.bits == 64) return lanewise<double, double>(from, compare);
  const float_rules<float> rules(from.take("ftz"), false);
  return lanewise<float, float>(from, [=](float a, float b) { return compare(rules.operand(a), rules.operand(b)); });
}

}  // namespace emulator
