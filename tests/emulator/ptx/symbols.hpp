#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "emulator/machine/kernel.hpp"
#include "emulator/ptx/declaration.hpp"
#include "emulator/ptx/module.hpp"

namespace emulator {

/// Gives a kernel's names their registers, addresses and places in the code, as its nested scopes open and close.
class symbols {
 public:
  symbols(kernel& made, ptx_module& source);

  void open_scope() { scopes_.emplace_back(); }
  /// Aims the branches to the scope's labels, and leaves the others to the scope around it.
  void close_scope();

  void add_register(std::string name, data_type type);
  void add_variable(const declaration& declared);
  void add_alias(std::string_view name, register_id other) { scopes_.back().names[std::string(name)] = other; }
  /// Both are for the instruction that comes next.
  void add_label(std::string_view name);
  void add_branch(std::string_view label);

  /// For a variable, the register that holds its address.
  [[nodiscard]] register_id find(std::string_view name);
  [[nodiscard]] register_id constant(std::uint64_t value);

 private:
  struct scope {
    std::unordered_map<std::string, register_id> names;
    std::unordered_map<std::string_view, std::uint32_t> labels;
    std::vector<std::pair<std::size_t, std::string_view>> branches;
  };

  register_id new_register(unsigned bits);
  std::uint32_t place(const declaration& declared);

  kernel& kernel_;
  ptx_module& module_;
  std::vector<scope> scopes_{1};
  std::map<std::uint64_t, register_id> constants_;
};

}  // namespace emulator
