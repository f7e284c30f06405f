#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/cpu/kernel/work_unit.hpp"
#include "kvcache/cpu/page_buffer.hpp"

namespace kvcache::detail::cpu {

struct work_task {
  std::size_t unit;
  int first_segment;
  int end_segment;
};

/// One thread's working memory.
struct scratch {
  float* queries;      ///< [head][query / most_rows][key_stride][query % most_rows]
  float* logits;       ///< [query][tile_tokens], and then the weights
  float* corrections;  ///< [query][widest_vector]
  float* segment;      ///< [head][query][state_stride]
  float* total;        ///< [head][query][state_stride]
  float* converted;    ///< A tile of one plane, as floats.
  float* ranges;       ///< [step or centre][strip][key_stride], for staged keys
};

/// Cuts a batch into tasks of even size for threads to claim, and holds the memory that they need.
/// That only grows, so a steady step allocates nothing.
class schedule {
 public:
  template <class Table>
  void plan(const attention_shape& shape, const Table& table, array_ref<const batch_row> rows, int threads) {
    shape_ = shape;
    list_units(table, rows, heads_together(table, rows, threads));
    const std::int64_t partials = place_cells(list_tasks(threads));
    workers_ = static_cast<int>(std::min(static_cast<std::size_t>(threads), tasks_.size()));

    const auto bytes = static_cast<std::size_t>(workers_ * scratch_floats() + partials) * sizeof(float);
    if (memory_.size() < bytes) memory_ = page_buffer(2 * bytes);
    if (counters_.size() <= units_.size()) counters_ = std::vector<std::atomic<int>>(2 * units_.size() + 1);
    for (std::size_t counter = 0; counter <= units_.size(); ++counter)
      counters_[counter].store(0, std::memory_order_relaxed);
  }

  [[nodiscard]] const attention_shape& shape() const noexcept { return shape_; }
  [[nodiscard]] int workers() const noexcept { return workers_; }
  [[nodiscard]] array_ref<const work_unit> units() const noexcept { return units_; }
  [[nodiscard]] const work_unit& unit_of(const work_task& task) const noexcept { return units_[task.unit]; }

  /// Null when none is left.
  [[nodiscard]] const work_task* claim() noexcept {
    const auto next = static_cast<std::size_t>(counters_[units_.size()]++);
    return next < tasks_.size() ? &tasks_[next] : nullptr;
  }

  /// True for the last of a unit's tasks to finish, which then merges their partial results.
  [[nodiscard]] bool finish(const work_task& task) noexcept { return ++counters_[task.unit] == unit_of(task).tasks; }

  [[nodiscard]] float* partial(const work_unit& unit, int segment) const noexcept {
    return floats() + workers_ * scratch_floats() + unit.first_partial +
           std::int64_t{segment} * unit.states() * shape_.state_stride();
  }

  /// `observed` counts from the unit's first query that reports mass.
  [[nodiscard]] float* cells(const work_unit& unit, int head_index, int observed) const noexcept {
    return floats() + workers_ * scratch_floats() + unit.first_cell +
           (std::int64_t{head_index} * unit.observed + observed) * 2 * unit.cells;
  }

  [[nodiscard]] scratch scratch_of(int worker) const noexcept {
    scratch memory{};
    memory.queries = floats() + worker * scratch_floats();
    memory.logits = memory.queries + most_queries_ * shape_.key_stride();
    memory.corrections = memory.logits + most_queries_ * tile_tokens;
    memory.segment = memory.corrections + most_queries_ * widest_vector;
    memory.total = memory.segment + most_queries_ * shape_.state_stride();
    memory.ranges = memory.total + most_queries_ * shape_.state_stride();
    memory.converted = memory.ranges + std::int64_t{2} * tile_strips * shape_.key_stride();
    return memory;
  }

 private:
  [[nodiscard]] float* floats() const noexcept { return reinterpret_cast<float*>(memory_.data()); }

  [[nodiscard]] std::int64_t scratch_floats() const noexcept {
    return most_queries_ * (shape_.key_stride() + tile_tokens + widest_vector + 2 * shape_.state_stride()) +
           std::int64_t{tile_tokens + 2 * tile_strips} * std::max(shape_.key_stride(), shape_.value_stride());
  }

  /// Adjacent heads are adjacent in memory, and longer runs read faster. But every thread needs work.
  template <class Table>
  [[nodiscard]] int heads_together(const Table& table, array_ref<const batch_row> rows, int threads) const noexcept {
    constexpr int channels_a_run = 1024;
    std::int64_t segments = 0;
    for (const batch_row& row : rows) {
      if (row.tokens > 0) segments += segments_in(shape_.visible(table, row, 0, key_part::recent));
    }
    const std::int64_t affordable = segments * shape_.kv_heads / (std::int64_t{4} * threads);
    const int wanted = ceil_div(channels_a_run, shape_.key_size + shape_.value_size);
    return static_cast<int>(std::clamp<std::int64_t>(affordable, 1, std::min(wanted, shape_.kv_heads)));
  }

  template <class Table>
  void list_units(const Table& table, array_ref<const batch_row> rows, int most_heads_together) {
    units_.clear();
    most_queries_ = 0;
    for (const batch_row& row : rows) {
      const std::int64_t queries = std::int64_t{row.tokens} * shape_.group_size;
      if (queries == 0) continue;
      const std::int64_t step = round_up(ceil_div(queries, ceil_div(queries, most_unit_queries)), most_rows);
      const int heads = queries <= most_direct_queries ? most_heads_together : 1;
      most_queries_ = std::max(most_queries_, heads * step);
      for (int head = 0; head < shape_.kv_heads; head += heads) {
        for (std::int64_t first = 0; first < queries; first += step) {
          const std::int64_t end = std::min(queries, first + step);
          work_unit& unit = units_.emplace_back(work_unit{.row = row,
                                                          .first_head = head,
                                                          .heads = std::min(heads, shape_.kv_heads - head),
                                                          .first_query = first,
                                                          .queries = static_cast<int>(end - first)});
          for (std::size_t index = 0; index < (shape_.staged_block != 0 ? 4U : 2U); ++index) {
            const auto part = static_cast<key_part>(index);
            unit.keys[index] = {shape_.visible(table, row, first, part).begin,
                                shape_.visible(table, row, end - 1, part).end};
          }
        }
      }
    }
  }

  /// Tasks shrink toward the end of the list, so that the threads finish together. Returns the floats
  /// that partial results need.
  std::int64_t list_tasks(int threads) {
    std::int64_t cost_left = 0;
    for (const work_unit& unit : units_) cost_left += unit.cost();
    tasks_.clear();
    std::int64_t partials = 0;
    for (std::size_t index = 0; index < units_.size(); ++index) {
      work_unit& unit = units_[index];
      const int segments = unit.segments();
      const std::int64_t segment_cost = unit.cost() / std::max(1, segments);
      unit.tasks = 0;
      int first = 0;
      do {
        const std::int64_t share =
            threads == 1 ? segments : std::max<std::int64_t>(1, cost_left / (2 * segment_cost * threads));
        const int end = static_cast<int>(std::min<std::int64_t>(segments, first + share));
        tasks_.push_back({index, first, end});
        cost_left -= (end - first) * segment_cost;
        first = end;
        ++unit.tasks;
      } while (first < segments);
      unit.first_partial = partials;
      if (unit.tasks > 1) partials += std::int64_t{segments} * unit.states() * shape_.state_stride();
    }
    return partials;
  }

  /// Puts the cells after `floats` others, and returns the total.
  std::int64_t place_cells(std::int64_t floats) noexcept {
    if (!shape_.reports_mass) return floats;
    for (work_unit& unit : units_) {
      const std::int64_t unobserved = std::int64_t{unit.row.tokens - unit.row.mass.tokens} * shape_.group_size;
      unit.observed =
          static_cast<int>(std::clamp<std::int64_t>(unit.first_query + unit.queries - unobserved, 0, unit.queries));
      for (const position_range part : unit.keys) unit.cells += shape_.cells_in(part);
      unit.cells = round_up(unit.cells, widest_vector);
      unit.first_cell = floats;
      floats += std::int64_t{unit.heads} * unit.observed * 2 * unit.cells;
    }
    return floats;
  }

  attention_shape shape_{};
  std::vector<work_unit> units_;
  std::vector<work_task> tasks_;
  std::vector<std::atomic<int>> counters_;  // finished tasks of each unit, and then claimed tasks
  page_buffer memory_;
  std::int64_t most_queries_ = 0;
  int workers_ = 0;
};

}  // namespace kvcache::detail::cpu
