#pragma once

#include <cstdint>

#include "kvcache/core/host_device.hpp"
#include "kvcache/table/block_table.hpp"

namespace kvcache {

/// Gives every row its longest length up front. A lookup is one multiplication and room never runs
/// out; the price is 8 bytes for each block that each sequence could hold.
class flat_table {
 public:
  struct locator_type {
    std::int64_t row_entries;

    KVCACHE_HOST_DEVICE std::int64_t operator()(const std::int32_t* /*words*/, std::int32_t row,
                                                std::int32_t index) const noexcept {
      return 2 * (row * row_entries + index);
    }
  };

  explicit flat_table(table_shape shape) noexcept : shape_(shape) {}

  [[nodiscard]] std::int64_t words() const noexcept { return std::int64_t{2} * shape_.rows * shape_.row_entries; }
  [[nodiscard]] locator_type locator() const noexcept { return {shape_.row_entries}; }
  [[nodiscard]] static std::int64_t room_for(std::int32_t /*size*/) noexcept { return 0; }
  [[nodiscard]] static std::int64_t room_left() noexcept { return 0; }
  static void resize(table_words& /*words*/, std::int32_t /*row*/, std::int32_t /*from*/,
                     std::int32_t /*to*/) noexcept {}

 private:
  table_shape shape_;
};
static_assert(block_table<flat_table>);

}  // namespace kvcache
