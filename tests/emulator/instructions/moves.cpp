// Instructions that pass values on unchanged, or choose between them.

#include "emulator/instructions/lanewise.hpp"

namespace emulator {
namespace {

/// `mov d, {a, b}`, in which a takes the low bits.
action decode_pack(statement& from, unsigned bits) {
  const register_id to = from.take_register();
  return [=, parts = from.take_operand().parts](warp& on, lane_mask active) {
    const std::size_t each = bits / parts.size();
    per_lane<u64> whole{};
    for (std::size_t part = 0; part < parts.size(); ++part) {
      for (std::size_t lane = 0; lane < lanes; ++lane)
        whole[lane] |= (on.registers.get<u32>(parts[part], lane) & ((u64{1} << each) - 1)) << part * each;
    }
    on.registers.set(to, whole, active);
  };
}

action decode_unpack(statement& from, unsigned bits) {
  const std::vector<register_id> parts = from.take_operand().parts;
  return [=, whole = from.take_register()](warp& on, lane_mask active) {
    for (std::size_t part = 0; part < parts.size(); ++part) {
      const std::size_t first = part * bits / parts.size();
      per_lane<u32> words = on.registers.get<u32>({whole.row + static_cast<u32>(first / 32)});
      for (u32& word : words) word >>= first % 32;
      on.registers.set(parts[part], words, active);
    }
  };
}

action decode_copy(statement& from) {
  const data_type type = from.take_type();
  if (from.peek_operand(0).parts.size() > 1) return decode_unpack(from, type.bits);
  if (from.peek_operand(1).parts.size() > 1) return decode_pack(from, type.bits);
  if (type.kind == family::predicate) return lanewise<u32>(from, [](u32 a) { return a & 1U; });
  return type.bits == 64 ? lanewise<u64>(from, [](u64 a) { return a; }) : lanewise<u32>(from, [](u32 a) { return a; });
}

template <class T>
action decode_select(statement& from) {
  return lanewise<T, T, u32>(from, [](T a, T b, u32 is_first) { return is_first != 0 ? a : b; });
}

/// Between generic addresses and those of one state space.
action decode_address(statement& from) {
  from.require("u64");
  const std::string_view named = from.take_any({"global", "const", "shared", "local", "param"});
  const u64 base = named == "global" || named == "const" ? 0 : generic_base;
  return lanewise<u64>(from, [step = from.take("to") ? -base : base](u64 address) { return address + step; });
}

}  // namespace

action decode_move(statement& from) {
  if (from.opcode() == "mov") return decode_copy(from);
  if (from.opcode() == "cvta") return decode_address(from);
  if (from.opcode() != "selp") return {};
  return from.take_type().bits == 64 ? decode_select<u64>(from) : decode_select<u32>(from);
}

}  // namespace emulator
