#pragma once

#include "emulator/instructions/lanewise.hpp"

namespace emulator {

inline space take_space(statement& from) {
  if (!from.take_any({"global", "const"}).empty()) return space::global;
  if (!from.take_any({"shared", "shared::cta"}).empty()) return space::shared;
  if (from.take("local")) return space::local;
  return from.take("param") ? space::parameter : space::generic;
}

/// An operand such as `[a + 8]`, in a state space.
class address {
 public:
  address(space named, const operand& from) : space_(named), base_(from.parts[0]), offset_(from.offset) {}

  [[nodiscard]] u64 of(const warp& on, std::size_t lane) const {
    return offset_ + (base_.is_wide ? on.registers.get<u64>(base_, lane) : on.registers.get<u32>(base_, lane));
  }

  [[nodiscard]] place find(warp& on, std::size_t lane, std::size_t bytes) const {
    return on.memory->find(space_, of(on, lane), bytes, on.thread(lane));
  }

  [[nodiscard]] place find_writable(warp& on, std::size_t lane, std::size_t bytes) const {
    const place found = find(on, lane, bytes);
    if (found.home == space::parameter) fail("a write to a kernel's parameter");
    return found;
  }

 private:
  space space_;
  register_id base_;
  u64 offset_;
};

}  // namespace emulator
