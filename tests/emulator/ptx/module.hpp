#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <unordered_map>

namespace emulator {

/// The PTX of one translation unit. It is many megabytes, so nothing is read until it is asked for.
class ptx_module {
 public:
  /// `fat_binary` is what nvcc embedded, and must outlive the module.
  explicit ptx_module(const void* fat_binary) : fat_binary_(fat_binary) {}

  /// The text of a function or variable. It is empty if the module does not define the name.
  [[nodiscard]] std::string_view definition(std::string_view name);

  /// Of a variable in global or constant memory, which is made on first use.
  [[nodiscard]] std::uint64_t address_of(std::string_view name);

 private:
  void index();

  const void* fat_binary_;
  std::unordered_map<std::string_view, std::string_view> definitions_;
  std::map<std::string_view, std::uint64_t> addresses_;
};

}  // namespace emulator
