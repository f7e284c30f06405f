#include "emulator/machine/global_memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string_view>

#include "emulator/machine/fault.hpp"

namespace emulator::global_memory {
namespace {

constexpr std::size_t alignment = 256;
constexpr std::size_t gap_bytes = 1 << 20;
constexpr std::size_t reserved_bytes = std::size_t{1} << 41U;
/// Larger allocations are left as untouched pages, which cost nothing.
constexpr std::size_t largest_filled = std::size_t{256} << 20U;

std::uint64_t first_reserved = 0;
struct sigaction earlier_handler;

/// The access is tried again on return, and then meets the earlier handler.
void explain_crash(int signal, siginfo_t* about, void* /*context*/) {
  constexpr std::string_view text = "emulator: the host touched device memory\n";
  const bool is_ours = reinterpret_cast<std::uint64_t>(about->si_addr) - first_reserved < reserved_bytes;
  if (is_ours && ::write(STDERR_FILENO, text.data(), text.size()) > 0) std::_Exit(1);
  ::sigaction(signal, &earlier_handler, nullptr);
}

std::uint64_t reserve_addresses() {
  void* range = ::mmap(nullptr, reserved_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) die(fault("could not reserve addresses for device memory"));
  first_reserved = reinterpret_cast<std::uint64_t>(range);
  struct sigaction handler = {};
  handler.sa_sigaction = explain_crash;
  handler.sa_flags = SA_SIGINFO;
  ::sigaction(SIGSEGV, &handler, &earlier_handler);
  return first_reserved;
}

std::uint64_t take_addresses(std::size_t bytes) {
  static std::uint64_t next = reserve_addresses();
  const std::uint64_t address = next + gap_bytes + alignment;
  next += (bytes / gap_bytes + 2) * gap_bytes;
  if (next - first_reserved > reserved_bytes) die(fault("the addresses for device memory have run out"));
  return address;
}

/// Never destroyed, since a program's static objects may free memory as it ends.
auto& allocations() {
  static auto& all = *new std::map<std::uint64_t, allocation, std::greater<>>;
  return all;
}

std::byte* take_bytes(std::size_t bytes, int device) {
  void* data = nullptr;
  if (bytes > bytes_free(device) || ::posix_memalign(&data, alignment, bytes) != 0) return nullptr;
  if (bytes <= largest_filled) std::memset(data, unwritten, bytes);
  return static_cast<std::byte*>(data);
}

}  // namespace

const allocation* allocate(std::size_t bytes, memory_kind kind, int device) {
  std::byte* const data = take_bytes(bytes, device);
  if (data == nullptr) return nullptr;
  const auto address = kind == memory_kind::device ? take_addresses(bytes) : reinterpret_cast<std::uint64_t>(data);
  return &(allocations()[address] = {address, bytes, data, kind, device});
}

std::uint64_t reserve(std::size_t bytes, std::size_t granule) {
  return (take_addresses(bytes + granule) + granule - 1) / granule * granule;
}

const allocation* allocate_at(std::uint64_t address, std::size_t bytes, int device) {
  std::byte* const data = take_bytes(bytes, device);
  return data == nullptr ? nullptr : &(allocations()[address] = {address, bytes, data, memory_kind::device, device});
}

void release(const allocation& made) { std::free(allocations().extract(made.address).mapped().data); }

const allocation* find(std::uint64_t address) {
  const auto found = allocations().lower_bound(address);
  return found != allocations().end() && found->second.holds(address, 1) ? &found->second : nullptr;
}

std::size_t bytes_free(int device) {
  std::size_t left = device_bytes;
  for (const auto& [address, made] : allocations()) {
    if (made.kind == memory_kind::device && made.device == device) left -= made.bytes;
  }
  return left;
}

}  // namespace emulator::global_memory
