#pragma once

#include <cstdint>
#include <string_view>

#include "emulator/ptx/statement.hpp"
#include "emulator/ptx/tokens.hpp"

namespace emulator {

/// A variable or parameter, such as `.shared .align 16 .b8 name[64]`.
struct declaration {
  std::string_view name;
  space home = space::global;
  bool is_extern = false;
  std::uint32_t alignment = 0;
  std::uint32_t element_bytes = 0;
  std::uint32_t bytes = 0;
};

/// Stops before any initializer.
inline declaration take_declaration(tokens& text) {
  declaration found;
  while (text.peek().starts_with('.')) {
    const std::string_view word = text.take().substr(1);
    if (const std::optional<data_type> type = data_type::named(word)) {
      found.element_bytes = type->bits / 8;
    } else if (word == "align") {
      found.alignment = static_cast<std::uint32_t>(text.take_number());
    } else if (word == "shared") {
      found.home = space::shared;
    } else if (word == "local") {
      found.home = space::local;
    } else if (word == "param") {
      found.home = space::parameter;
    } else if (word == "extern") {
      found.is_extern = true;
    } else if (word == "ptr") {  // what follows describes the memory pointed to
      text.take_if(".global");
      if (text.take_if(".align")) text.take_number();
    } else if (word != "global" && word != "const" && word != "visible" && word != "weak") {
      fail("unknown directive .", word);
    }
  }
  found.name = text.take();
  found.bytes = found.element_bytes;
  if (found.alignment == 0) found.alignment = found.element_bytes;
  if (text.take_if("[")) {
    found.bytes *= text.is_at_number() ? static_cast<std::uint32_t>(text.take_number()) : 0;
    text.expect("]");
  }
  return found;
}

}  // namespace emulator
