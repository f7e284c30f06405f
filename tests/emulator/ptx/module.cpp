#include "emulator/ptx/module.hpp"

#include <cstring>

#include "emulator/machine/global_memory.hpp"
#include "emulator/ptx/declaration.hpp"

namespace emulator {
namespace {

/// A fat binary is this header, and then entries that each have a header and a payload.
struct fat_header {
  std::uint32_t magic;
  std::uint16_t version;
  std::uint16_t header_bytes;
  std::uint64_t payload_bytes;
};

struct entry_header {
  static constexpr std::uint16_t ptx = 1;

  std::uint16_t kind;
  std::uint16_t version;
  std::uint32_t header_bytes;
  std::uint64_t payload_bytes;
  std::uint32_t compressed_bytes;
  std::uint32_t unused[2];
  std::uint32_t architecture;
};

std::string_view find_ptx(const void* fat_binary) {
  const auto& whole = *static_cast<const fat_header*>(fat_binary);
  const char* next = static_cast<const char*>(fat_binary) + whole.header_bytes;
  for (const char* end = next + whole.payload_bytes; next < end;) {
    entry_header entry;
    std::memcpy(&entry, next, sizeof entry);
    const std::string_view payload(next + entry.header_bytes, entry.payload_bytes);
    if (entry.kind == entry_header::ptx && entry.architecture == 80 && entry.compressed_bytes == 0)
      return payload.substr(0, payload.find('\0'));
    next += entry.header_bytes + entry.payload_bytes;
  }
  fail("the program has no plain PTX for compute_80: compile it for that architecture, with --no-compress");
}

/// The length of what begins the text and ends in a semicolon or a closing brace.
std::size_t first_item_size(std::string_view text) {
  int depth = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char mark = text[at];
    if (mark == '/' && text.substr(at).starts_with("//")) at = std::min(text.find('\n', at), text.size());
    if (mark == '{') ++depth;
    if (mark == '}') --depth;
    if ((mark == '}' || mark == ';') && depth == 0) return at + 1;
  }
  return text.size();
}

}  // namespace

void ptx_module::index() {
  for (std::string_view rest = find_ptx(fat_binary_); !rest.empty();) {
    const std::size_t size = first_item_size(rest);
    tokens head(rest.substr(0, size));
    rest.remove_prefix(size);
    while (head.peek() == ".version" || head.peek() == ".target" || head.peek() == ".address_size")
      head.skip_past('\n');

    // The name is the first word that is neither a directive, a number nor a function's result.
    const std::string_view item = head.up_to('\0');
    bool is_function = false;
    while (head.peek().starts_with('.') || head.is_at_number()) is_function |= head.take() == ".func";
    if (head.peek() == "(") head.skip_past(')');
    if (!is_function || item.ends_with('}')) definitions_[head.peek()] = item;
  }
}

std::string_view ptx_module::definition(std::string_view name) {
  if (definitions_.empty()) index();
  const auto found = definitions_.find(name);
  return found != definitions_.end() ? found->second : std::string_view();
}

std::uint64_t ptx_module::address_of(std::string_view name) {
  if (const auto found = addresses_.find(name); found != addresses_.end()) return found->second;
  tokens text(definition(name));
  const declaration declared = take_declaration(text);
  const allocation* made = global_memory::allocate(declared.bytes, memory_kind::device, global_memory::any_device);
  if (made == nullptr) fail("no room for the variable ", name);
  std::memset(made->data, 0, made->bytes);
  if (text.take_if("=")) {
    text.take_if("{");
    for (std::size_t at = 0; at < made->bytes && (at == 0 || text.take_if(",")); at += declared.element_bytes) {
      const std::uint64_t value = text.take_number();
      std::memcpy(made->data + at, &value, declared.element_bytes);
    }
  }
  return addresses_[declared.name] = made->address;
}

}  // namespace emulator
