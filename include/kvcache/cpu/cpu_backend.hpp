#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/cpu/detail/page_buffer.hpp"
#include "kvcache/cpu/detail/split_buffer.hpp"
#include "kvcache/cpu/detail/summarize.hpp"
#include "kvcache/view/backend.hpp"

namespace kvcache {

/// Keeps the pool and the tables in host memory, and applies a plan at once, on the calling thread.
class cpu_backend {
 public:
  static constexpr memory_space space = memory_space::host;
  static constexpr block_layout native_layout = block_layout::interleaved;
  static constexpr bool applies_whole_plans = true;
  static constexpr bool has_slow_memory = true;

  explicit cpu_backend(const backend_shape& shape)
      : pool_(shape.memory.empty() ? allocate_pool(shape) : shape.memory.data()),
        block_bytes_(shape.block_bytes),
        summaries_(shape.summary_bytes > 0 ? detail::page_buffer(shape.blocks * shape.summary_bytes)
                                           : detail::page_buffer()),
        summary_bytes_(shape.summary_bytes),
        words_(shape.table_words),
        places_(shape.places.begin(), shape.places.end()),
        groups_(shape.groups),
        first_slow_(shape.slow_blocks > 0 ? static_cast<std::int32_t>(shape.blocks - shape.slow_blocks) : INT32_MAX),
        mass_(detail::greater(shape.max_masses, shape.most_masses)) {}

  [[nodiscard]] std::byte* pool() const noexcept { return pool_; }
  [[nodiscard]] const std::int32_t* table_words() const noexcept { return words_.data(); }
  [[nodiscard]] const layer_place* places() const noexcept { return places_.data(); }
  [[nodiscard]] std::byte* summaries() const noexcept { return summaries_.data(); }

  batch_view apply(const step_plan& plan) noexcept {
    const std::int32_t paged_from = is_paging() ? first_slow_ : INT32_MAX;
    for (const block_copy& copy : plan.copies) {
      for (const block_id block : {copy.from, copy.to}) {
        if (index_of(block) >= paged_from) detail::page_in(bytes_of(block), block_bytes_);
      }
    }
    for (const block_copy& copy : plan.copies) {
      std::copy_n(bytes_of(copy.from), block_bytes_, bytes_of(copy.to));
      std::copy_n(summaries_of(copy.from), summary_bytes_, summaries_of(copy.to));
    }
    for (const block_id block : plan.zeroed_blocks) std::fill_n(bytes_of(block), block_bytes_, std::byte{0});
    for (const table_edit& edit : plan.table_edits)
      std::copy_n(edit.words, table_edit::line_words, &words_[edit.first_word]);
    masses_ = plan.masses;
    std::fill_n(mass_.data(), masses_, 0.0F);
    return {.rows = plan.rows,
            .slots = plan.slots,
            .groups = groups_,
            .positions = plan.positions,
            .sink_positions = plan.sink_positions,
            .block_mass = {mass_.data(), masses_},
            .state_parts = plan.state_parts,
            .state_blocks = plan.state_blocks,
            .ancestors = plan.ancestors,
            .mask_positions = plan.mask_positions,
            .encoder_rows = plan.encoder_rows,
            .paged_from = paged_from};
  }

  /// The mass is in host memory already, and so must be taken before the next `apply`.
  static bool fetch_mass() noexcept { return true; }
  std::span<const float> take_mass() noexcept {
    return {mass_.data(), static_cast<std::size_t>(std::exchange(masses_, 0))};
  }

  /// For the tiers: see `pool_description::summarize`.
  template <class View>
  friend auto summarizer_of(const cpu_backend& /*backend*/, const View& view) {
    return [view](const auto& /*fence*/, int group, block_id block, int tokens) {
      detail::for_each_summarized(view, group, tokens, [&](const typename View::layer_type& layer, int runs) {
        std::vector<float> keys(static_cast<std::size_t>(summary_tokens * layer.key_size()));
        for (int head = 0; head < layer.kv_heads; ++head)
          detail::cpu::summarize_runs(layer, block, head, 0, runs, keys.data());
      });
    };
  }

 private:
  [[nodiscard]] std::byte* allocate_pool(const backend_shape& shape) {
    const std::size_t fast_bytes = (shape.blocks - shape.slow_blocks) * shape.block_bytes;
    if (shape.slow_blocks == 0) return (owned_ = detail::page_buffer(fast_bytes)).data();
    split_ = {fast_bytes, shape.slow_blocks * shape.block_bytes, std::string(shape.slow_folder)};
    return split_.data();
  }

  /// Asking for pages that are in memory takes longer than reading them, so a step asks only if the last met the disk.
  [[nodiscard]] bool is_paging() noexcept {
    if (first_slow_ == INT32_MAX) return false;
    const std::int64_t before = std::exchange(disk_reads_, detail::disk_reads());
    return disk_reads_ != before;
  }

  [[nodiscard]] std::byte* summaries_of(block_id block) const noexcept {
    return summaries() + static_cast<std::size_t>(block) * summary_bytes_;
  }
  [[nodiscard]] std::byte* bytes_of(block_id block) const noexcept {
    return pool_ + static_cast<std::size_t>(block) * block_bytes_;
  }

  detail::page_buffer owned_;
  detail::split_buffer split_;
  std::byte* pool_;
  std::size_t block_bytes_;
  detail::page_buffer summaries_;
  std::size_t summary_bytes_;
  detail::fixed_array<std::int32_t> words_;
  std::vector<layer_place> places_;
  int groups_;
  std::int32_t first_slow_;
  std::int64_t disk_reads_ = 0;
  detail::fixed_array<float> mass_;
  std::int32_t masses_ = 0;
};
static_assert(mass_backend<cpu_backend> && whole_plan_backend<cpu_backend> && summary_backend<cpu_backend>);

}  // namespace kvcache
