#include "emulator/machine/block_memory.hpp"

#include <algorithm>

namespace emulator {
namespace {

/// All launches share these. What an earlier thread block left in one is older than any clock, and so harmless.
template <space Watched>
race_detector& detector() {
  static auto& made = *new race_detector(Watched == space::shared ? 16 : 14);
  return made;
}

}  // namespace

block_memory::block_memory(const kernel& code, std::span<const std::byte> parameters, std::size_t threads,
                           std::uint32_t dynamic_bytes, int device)
    : variables_(code.variables),
      shared_(code.shared_bytes + dynamic_bytes),
      local_(threads * code.local_bytes),
      parameters_(parameters.begin(), parameters.end()),
      local_bytes_(code.local_bytes),
      device_(device),
      shared_races_(detector<space::shared>()),
      global_races_(detector<space::global>()) {
  if (!code.dynamic_shared) return;
  variables_[*code.dynamic_shared].offset = code.shared_bytes;
  variables_[*code.dynamic_shared].bytes = dynamic_bytes;
}

void block_memory::clear() {
  std::fill(shared_.begin(), shared_.end(), std::byte{unwritten});
  std::fill(local_.begin(), local_.end(), std::byte{unwritten});
}

allocation block_memory::find_allocation(std::uint64_t address, std::size_t bytes) const {
  const allocation* found = global_memory::find(address);
  if (found == nullptr || !found->holds(address, bytes))
    fail("out of bounds of global memory: ", bytes, " bytes at 0x", std::hex, address);
  if (found->kind == memory_kind::device && found->device != device_ && found->device != global_memory::any_device)
    fail("a kernel on device ", device_, " touched the memory of device ", found->device);
  return *found;
}

void block_memory::fail_outside(space named, std::uint32_t address, std::size_t bytes) const {
  constexpr const char* names[] = {"shared", "local", "parameter"};
  const char* name = names[static_cast<int>(named)];
  const std::size_t window = address / variable::window_bytes;
  if (window >= variables_.size() || variables_[window].home != named)
    fail("out of bounds of ", name, " memory: no variable is at 0x", std::hex, address);
  fail("out of bounds of ", name, " memory: ", bytes, " bytes at offset ",
       std::int64_t{address} - variables_[window].address, " of a variable of ", variables_[window].bytes);
}

}  // namespace emulator
