#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

/// Every byte of memory that nothing has written yet. It makes a NaN in each float format.
inline constexpr int unwritten = 0xFF;

enum class memory_kind : std::uint8_t { device, pinned, managed };

/// Memory that kernels can reach. The address of device memory is one that the host cannot touch, and is never used
/// again. Its bytes lie elsewhere.
struct allocation {
  std::uint64_t address = 0;
  std::size_t bytes = 0;
  std::byte* data = nullptr;
  memory_kind kind = memory_kind::device;
  int device = 0;

  [[nodiscard]] bool holds(std::uint64_t first, std::size_t count) const {
    return first - address < bytes && count <= bytes - (first - address);
  }
  [[nodiscard]] std::byte* at(std::uint64_t inside) const { return data + (inside - address); }
};

namespace global_memory {

inline constexpr std::size_t device_bytes = std::size_t{16} << 30U;

/// Stands for the device of a module's variables, of which all devices share one copy.
inline constexpr int any_device = -1;

/// Null if there is no room.
[[nodiscard]] const allocation* allocate(std::size_t bytes, memory_kind kind, int device);
/// Addresses for device memory that start at a multiple of `granule`, and that nothing can reach yet.
[[nodiscard]] std::uint64_t reserve(std::size_t bytes, std::size_t granule);
/// Puts memory behind reserved addresses.
[[nodiscard]] const allocation* allocate_at(std::uint64_t address, std::size_t bytes, int device);
void release(const allocation& made);

/// Null if no allocation holds the address.
[[nodiscard]] const allocation* find(std::uint64_t address);
[[nodiscard]] std::size_t bytes_free(int device);

}  // namespace global_memory
}  // namespace emulator
