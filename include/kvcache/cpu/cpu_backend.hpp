#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kvcache/core/fixed_array.hpp"
#include "kvcache/cpu/page_buffer.hpp"
#include "kvcache/view/backend.hpp"

namespace kvcache {

/// Keeps the pool and the tables in host memory, and applies a plan at once, on the calling thread.
class cpu_backend {
 public:
  static constexpr memory_space space = memory_space::host;
  static constexpr block_layout native_layout = block_layout::transposed_keys;

  explicit cpu_backend(const backend_shape& shape)
      : owned_(shape.memory.empty() ? detail::page_buffer(shape.blocks * shape.block_bytes) : detail::page_buffer()),
        pool_(shape.memory.empty() ? owned_.data() : shape.memory.data()),
        block_bytes_(shape.block_bytes),
        words_(shape.table_words),
        places_(shape.places.begin(), shape.places.end()),
        groups_(shape.groups) {}

  [[nodiscard]] std::byte* pool() const noexcept { return pool_; }
  [[nodiscard]] const std::int32_t* table_words() const noexcept { return words_.data(); }
  [[nodiscard]] const layer_place* places() const noexcept { return places_.data(); }

  batch_view apply(const step_plan& plan) noexcept {
    for (const block_copy& copy : plan.copies) std::copy_n(bytes_of(copy.from), block_bytes_, bytes_of(copy.to));
    for (const table_edit& edit : plan.table_edits)
      std::copy_n(edit.words, table_edit::line_words, &words_[edit.first_word]);
    return {.rows = plan.rows,
            .slots = plan.slots,
            .groups = groups_,
            .positions = plan.positions,
            .sink_positions = plan.sink_positions};
  }

 private:
  [[nodiscard]] std::byte* bytes_of(block_id block) const noexcept {
    return pool_ + static_cast<std::size_t>(block) * block_bytes_;
  }

  detail::page_buffer owned_;
  std::byte* pool_;
  std::size_t block_bytes_;
  detail::fixed_array<std::int32_t> words_;
  std::vector<layer_place> places_;
  int groups_;
};
static_assert(cache_backend<cpu_backend>);

}  // namespace kvcache
