#include "emulator/ptx/statement.hpp"

#include <algorithm>
#include <utility>

#include "emulator/machine/fault.hpp"

namespace emulator {

std::optional<data_type> data_type::named(std::string_view name) {
  using enum family;
  static constexpr std::pair<std::string_view, data_type> types[] = {{"b8", {unsigned_integer, 8}},
                                                                     {"u8", {unsigned_integer, 8}},
                                                                     {"s8", {signed_integer, 8}},
                                                                     {"b16", {unsigned_integer, 16}},
                                                                     {"u16", {unsigned_integer, 16}},
                                                                     {"s16", {signed_integer, 16}},
                                                                     {"b32", {unsigned_integer, 32}},
                                                                     {"u32", {unsigned_integer, 32}},
                                                                     {"s32", {signed_integer, 32}},
                                                                     {"b64", {unsigned_integer, 64}},
                                                                     {"u64", {unsigned_integer, 64}},
                                                                     {"s64", {signed_integer, 64}},
                                                                     {"pred", {predicate, 1}},
                                                                     {"f32", {real, 32}},
                                                                     {"f64", {real, 64}},
                                                                     {"f16", {f16, 16}},
                                                                     {"f16x2", {f16, 32}},
                                                                     {"bf16", {bf16, 16}},
                                                                     {"bf16x2", {bf16, 32}}};
  for (const auto& [known, type] : types) {
    if (known == name) return type;
  }
  return std::nullopt;
}

statement::statement(std::string_view word, std::vector<operand> operands)
    : opcode_(word.substr(0, word.find('.'))), operands_(std::move(operands)) {
  for (word.remove_prefix(opcode_.size()); !word.empty(); word.remove_prefix(1 + modifiers_.back().size()))
    modifiers_.push_back(word.substr(1, word.find('.', 1) - 1));
}

bool statement::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

std::string_view statement::take_any(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) {
    if (take(modifier)) return modifier;
  }
  return {};
}

void statement::require(std::string_view modifier) {
  if (!take(modifier)) fail("unknown form of ", opcode_, ", without .", modifier);
}

std::optional<data_type> statement::peek_type() const {
  for (const std::string_view modifier : modifiers_) {
    if (const std::optional<data_type> type = data_type::named(modifier)) return type;
  }
  return std::nullopt;
}

data_type statement::take_type() {
  for (const std::string_view modifier : modifiers_) {
    if (const std::optional<data_type> type = data_type::named(modifier); type && take(modifier)) return *type;
  }
  fail("unknown type for ", opcode_);
}

const operand& statement::peek_operand(std::size_t ahead) const {
  if (ahead >= operands_left()) fail("unknown form of ", opcode_, ", with too few operands");
  return operands_[taken_ + ahead];
}

operand statement::take_operand() {
  const operand& next = peek_operand();
  ++taken_;
  return next;
}

std::vector<register_id> statement::take_registers(std::size_t count) {
  const operand next = take_operand();
  if (next.parts.size() != count || next.is_negated) fail("unknown form of operand ", taken_, " of ", opcode_);
  return next.parts;
}

void statement::require_all_taken() const {
  if (!modifiers_.empty()) fail("unknown modifier .", modifiers_[0], " of ", opcode_);
  if (operands_left() != 0) fail("unknown form of ", opcode_, ", with too many operands");
}

}  // namespace emulator
