#include "emulator/ptx/symbols.hpp"

#include <utility>

namespace emulator {

symbols::symbols(kernel& made, ptx_module& source) : kernel_(made), module_(source) {
  for (std::uint32_t row = 0; row < special_registers.size(); ++row) add_alias(special_registers[row], {row});
  add_alias("WARP_SZ", constant(lanes));
  add_alias("_", new_register(64));
}

void symbols::close_scope() {
  const scope closed = std::move(scopes_.back());
  scopes_.pop_back();
  for (const auto& [branch, label] : closed.branches) {
    if (const auto found = closed.labels.find(label); found != closed.labels.end()) {
      kernel_.code[branch].target = found->second;
    } else if (scopes_.size() > 1) {
      scopes_.back().branches.emplace_back(branch, label);
    } else {
      fail("unknown label ", label);
    }
  }
}

void symbols::add_register(std::string name, data_type type) {
  scopes_.back().names[std::move(name)] = new_register(type.bits);
}

void symbols::add_variable(const declaration& declared) { add_alias(declared.name, constant(place(declared))); }

void symbols::add_label(std::string_view name) {
  scopes_.back().labels[name] = static_cast<std::uint32_t>(kernel_.code.size());
}

void symbols::add_branch(std::string_view label) { scopes_.back().branches.emplace_back(kernel_.code.size(), label); }

register_id symbols::find(std::string_view name) {
  const std::string key(name);
  for (auto inner = scopes_.rbegin(); inner != scopes_.rend(); ++inner) {
    if (const auto found = inner->names.find(key); found != inner->names.end()) return found->second;
  }
  tokens text(module_.definition(name));
  if (text.peek().empty()) fail("unknown name ", name);
  const declaration declared = take_declaration(text);
  return scopes_[0].names[key] = constant(declared.home == space::global ? module_.address_of(name) : place(declared));
}

register_id symbols::constant(std::uint64_t value) {
  const auto [found, is_new] = constants_.try_emplace(value);
  if (is_new) {
    found->second = new_register(64);
    kernel_.constants.emplace_back(found->second, value);
  }
  return found->second;
}

register_id symbols::new_register(unsigned bits) {
  return {std::exchange(kernel_.rows, kernel_.rows + (bits == 64 ? 2 : 1)), bits == 64, bits == 1};
}

/// Returns the address. Every `extern` shared array is the same one.
std::uint32_t symbols::place(const declaration& declared) {
  if (declared.is_extern && kernel_.dynamic_shared) return kernel_.variables[*kernel_.dynamic_shared].address;
  if (declared.is_extern) kernel_.dynamic_shared = kernel_.variables.size();

  std::uint32_t* used = &kernel_.parameter_bytes;
  if (declared.home == space::shared) used = &kernel_.shared_bytes;
  if (declared.home == space::local) used = &kernel_.local_bytes;
  const auto window = static_cast<std::uint32_t>(kernel_.variables.size()) * variable::window_bytes;
  kernel_.variables.push_back({declared.home, window + declared.alignment, declared.bytes, *used});
  *used += (declared.bytes + 3) / 4 * 4;  // races are watched a word at a time
  return kernel_.variables.back().address;
}

}  // namespace emulator
