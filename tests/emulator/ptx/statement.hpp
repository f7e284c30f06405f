#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "emulator/machine/kernel.hpp"

namespace emulator {

enum class family : std::uint8_t { unsigned_integer, signed_integer, predicate, real, f16, bf16 };

struct data_type {
  family kind;
  unsigned bits;  ///< Of both halves, for a pair.

  [[nodiscard]] bool is_integer() const { return kind <= family::signed_integer; }
  [[nodiscard]] bool is_signed() const { return kind == family::signed_integer; }
  [[nodiscard]] bool is_half() const { return kind >= family::f16; }
  [[nodiscard]] bool is_pair() const { return is_half() && bits == 32; }

  /// Empty unless `name`, which has no dot, is a type's.
  [[nodiscard]] static std::optional<data_type> named(std::string_view name);
};

struct operand {
  std::vector<register_id> parts;  ///< One, or those of `{a, b}` or `a|b`.
  std::uint64_t offset = 0;        ///< In `[a + offset]`.
  bool is_negated = false;
};

/// One instruction's opcode, modifiers and operands. Whoever decodes it takes each that it understands, and any that
/// is left is an error.
class statement {
 public:
  /// `word` is such as `ld.global.f32`.
  statement(std::string_view word, std::vector<operand> operands);

  [[nodiscard]] std::string_view opcode() const { return opcode_; }

  bool take(std::string_view modifier);
  /// The one that was there, or else an empty string.
  std::string_view take_any(std::initializer_list<std::string_view> modifiers);
  void require(std::string_view modifier);

  /// The first type that is left.
  [[nodiscard]] std::optional<data_type> peek_type() const;
  data_type take_type();

  [[nodiscard]] std::size_t operands_left() const { return operands_.size() - taken_; }
  [[nodiscard]] const operand& peek_operand(std::size_t ahead = 0) const;
  /// Of any form.
  operand take_operand();
  /// The registers of an operand that must have so many.
  std::vector<register_id> take_registers(std::size_t count);
  register_id take_register() { return take_registers(1)[0]; }

  /// Makes lanes wait at the instruction for those in a mask, or without one for the whole warp.
  void gather(std::optional<register_id> mask = std::nullopt, flow how = flow::collective) {
    kind = how;
    members = mask;
  }

  void require_all_taken() const;

  flow kind = flow::onward;
  std::optional<register_id> members;

 private:
  std::string_view opcode_;
  std::vector<std::string_view> modifiers_;
  std::vector<operand> operands_;
  std::size_t taken_ = 0;
};

}  // namespace emulator
