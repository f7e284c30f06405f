#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/cpu/detail/page_buffer.hpp"
#include "kvcache/view/backend.hpp"

namespace kvcache {

/// Keeps the pool and the tables in host memory, and applies a plan at once, on the calling thread.
class cpu_backend {
 public:
  static constexpr memory_space space = memory_space::host;
  static constexpr block_layout native_layout = block_layout::interleaved;

  explicit cpu_backend(const backend_shape& shape)
      : owned_(shape.memory.empty() ? detail::page_buffer(shape.blocks * shape.block_bytes) : detail::page_buffer()),
        pool_(shape.memory.empty() ? owned_.data() : shape.memory.data()),
        block_bytes_(shape.block_bytes),
        words_(shape.table_words),
        places_(shape.places.begin(), shape.places.end()),
        groups_(shape.groups),
        mass_(detail::greater(shape.max_masses, shape.most_masses)) {}

  [[nodiscard]] std::byte* pool() const noexcept { return pool_; }
  [[nodiscard]] const std::int32_t* table_words() const noexcept { return words_.data(); }
  [[nodiscard]] const layer_place* places() const noexcept { return places_.data(); }

  batch_view apply(const step_plan& plan) noexcept {
    for (const block_copy& copy : plan.copies) std::copy_n(bytes_of(copy.from), block_bytes_, bytes_of(copy.to));
    for (const table_edit& edit : plan.table_edits)
      std::copy_n(edit.words, table_edit::line_words, &words_[edit.first_word]);
    masses_ = plan.masses;
    std::fill_n(mass_.data(), masses_, 0.0F);
    return {.rows = plan.rows,
            .slots = plan.slots,
            .groups = groups_,
            .positions = plan.positions,
            .sink_positions = plan.sink_positions,
            .block_mass = {mass_.data(), masses_}};
  }

  /// The mass is in host memory already, and so must be taken before the next `apply`.
  static bool fetch_mass() noexcept { return true; }
  std::span<const float> take_mass() noexcept {
    return {mass_.data(), static_cast<std::size_t>(std::exchange(masses_, 0))};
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
  detail::fixed_array<float> mass_;
  std::int32_t masses_ = 0;
};
static_assert(mass_backend<cpu_backend>);

}  // namespace kvcache
