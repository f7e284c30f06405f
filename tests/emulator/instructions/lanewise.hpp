#pragma once

// What most instructions are made from.

#include <cfenv>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "emulator/instructions/instructions.hpp"
#include "emulator/machine/warp.hpp"

namespace emulator {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s8 = std::int8_t;
using s16 = std::int16_t;
using s32 = std::int32_t;
using s64 = std::int64_t;

template <class... Sources, class Function, std::size_t... Index>
action lanewise(register_id to, std::array<register_id, sizeof...(Sources)> from, Function function,
                std::index_sequence<Index...> /*indices*/) {
  return [=](warp& on, lane_mask active) {
    per_lane<decltype(function(Sources()...))> results;
    for (std::size_t lane = 0; lane < lanes; ++lane)
      results[lane] = function(on.registers.get<Sources>(from[Index], lane)...);
    on.registers.set(to, results, active);
  };
}

/// Takes a destination and an operand for each of `Sources`. The function runs for inactive lanes too, so that the
/// loop becomes vector code, and must therefore accept any values.
template <class... Sources, class Function>
action lanewise(statement& from, Function function) {
  const register_id to = from.take_register();
  std::array<register_id, sizeof...(Sources)> sources;
  for (register_id& source : sources) source = from.take_register();
  return lanewise<Sources...>(to, sources, function, std::index_sequence_for<Sources...>());
}

/// Calls `decode` with a zero of the C++ integer type that has the size and sign of `type`.
template <unsigned LeastBits = 16, class Decode>
action with_integer(data_type type, Decode decode) {
  const auto of_size = [&]<class T>(T) {
    if (type.is_signed()) return decode(std::make_signed_t<T>());
    return decode(T());
  };
  if constexpr (LeastBits == 8) {
    if (type.bits == 8) return of_size(u8());
  }
  if constexpr (LeastBits <= 16) {
    if (type.bits == 16) return of_size(u16());
  }
  if (type.bits == 32) return of_size(u32());
  if (type.bits == 64) return of_size(u64());
  fail("unknown type for this opcode, of ", type.bits, " bits");
}

/// Takes the statement's rounding modifier, if it has one, and makes the host's floats obey it.
inline action with_rounding(statement& from, action plain) {
  const std::string_view name = from.take_any({"rn", "rz", "rm", "rp"});
  if (name.empty() || name == "rn") return plain;
  const int directed = name == "rm" ? FE_DOWNWARD : FE_UPWARD;
  return [plain = std::move(plain), mode = name == "rz" ? FE_TOWARDZERO : directed](warp& on, lane_mask active) {
    std::fesetround(mode);
    plain(on, active);
    std::fesetround(FE_TONEAREST);
  };
}

/// The lanes in which a predicate operand, which may be negated, is true.
inline lane_mask where(const warp& on, const operand& predicate) {
  return on.registers.where(predicate.parts[0]) ^ (predicate.is_negated ? all_lanes : 0);
}

inline void do_nothing(warp& /*on*/, lane_mask /*active*/) {}

}  // namespace emulator
