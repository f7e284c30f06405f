#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/core/detail/plain_list.hpp"
#include "kvcache/cpu/detail/kernel/prefetcher.hpp"
#include "kvcache/cpu/detail/kernel/shared_prefixes.hpp"
#include "kvcache/cpu/detail/kernel/work_item.hpp"
#include "kvcache/cpu/detail/page_buffer.hpp"

namespace kvcache::detail::cpu {

struct work_task {
  std::size_t unit;
  int first_segment;
  int end_segment;
};

/// One thread's working memory.
struct scratch {
  float* queries;      ///< [head][query][key_stride]
  float* logits;       ///< [query][tile_tokens], and then the weights
  float* corrections;  ///< [query][widest_vector]
  float* segment;      ///< [head][query][state_stride]
  float* total;        ///< [head][query][state_stride]
  float* converted;    ///< A tile of one plane, as floats.
  float* ranges;       ///< [subtile][step or centre][key_stride], for staged keys
  float* scales;       ///< [tile_tokens]
  fetch_turn* turns;   ///< [value or key][channel]
  void* codes;         ///< A tile of keys, transposed.
};

/// Cuts a batch into tasks of even size for threads to claim, and holds the memory that they need. A batch is
/// run in two rounds: first the prefixes that rows share, and then each row's other keys.
class schedule {
 public:
  /// False if there is none.
  template <class Table>
  bool plan_prefixes(const attention_shape& shape, const Table& table, array_ref<const batch_row> rows, int threads) {
    shape_ = shape;
    prefixes_.find(shape, table, rows);
    if (prefixes_.prefixes().empty()) return false;
    units_.clear();
    for (const shared_prefixes::prefix& prefix : prefixes_.prefixes()) {
      work_item whole{.row = prefix.row, .sharers = prefixes_.queries_of(prefix)};
      whole.keys[static_cast<std::size_t>(key_part::recent)] = {0, prefix.tokens};
      add_units(whole, static_cast<std::int64_t>(prefix.queries),
                heads_together(prefix.tokens / segment_tokens, threads));
    }
    share_out(threads);
    return true;
  }

  template <class Table>
  void plan_rows(const Table& table, array_ref<const batch_row> rows, int threads) {
    std::int64_t segments = 0;
    for (const batch_row& row : rows) {
      if (row.tokens > 0) segments += segments_in(shape_.visible(table, row, 0, key_part::recent));
    }
    units_.clear();
    for (std::int64_t index = 0; index < rows.size(); ++index) {
      const batch_row& row = rows[index];
      const shared_prefixes::share share = prefixes_.share_of(index);
      const std::size_t first = units_.size();
      add_units({.row = row, .carried = share.carried}, std::int64_t{row.tokens} * shape_.group_size,
                heads_together(segments, threads));
      for (std::size_t added = first; added < units_.size(); ++added) find_keys(table, units_[added], share.tokens);
    }
    share_out(threads);
  }

  /// For `write`, which runs at another time.
  [[nodiscard]] growing_buffer& memory() noexcept { return memory_; }

  [[nodiscard]] const attention_shape& shape() const noexcept { return shape_; }
  [[nodiscard]] int workers() const noexcept { return workers_; }
  [[nodiscard]] array_ref<const work_item> units() const noexcept { return units_; }
  [[nodiscard]] const work_item& unit_of(const work_task& task) const noexcept { return units_[task.unit]; }

  /// Null when none is left.
  [[nodiscard]] const work_task* claim() noexcept {
    const auto next = static_cast<std::size_t>(counters_[units_.size()]++);
    return next < tasks_.size() ? &tasks_[next] : nullptr;
  }

  /// True for the last of a unit's tasks to finish, which then merges their partial results.
  [[nodiscard]] bool finish(const work_task& task) noexcept { return ++counters_[task.unit] == unit_of(task).tasks; }

  [[nodiscard]] float* partial(const work_item& unit, int segment) const noexcept {
    return floats_ + workers_ * scratch_floats() + unit.first_partial +
           std::int64_t{segment} * unit.states() * shape_.state_stride();
  }

  /// `observed` counts from the unit's first query that reports mass.
  [[nodiscard]] float* cells(const work_item& unit, int head_index, int observed) const noexcept {
    return floats_ + workers_ * scratch_floats() + unit.first_cell +
           (std::int64_t{head_index} * unit.observed + observed) * 2 * unit.cells;
  }

  [[nodiscard, KVCACHE_NOINLINE]] scratch scratch_of(int worker) const noexcept {
    scratch memory{};
    memory.queries = floats_ + worker * scratch_floats();
    memory.logits = memory.queries + max_queries_ * shape_.key_stride();
    memory.corrections = memory.logits + max_queries_ * tile_tokens;
    memory.segment = memory.corrections + max_queries_ * widest_vector;
    memory.total = memory.segment + max_queries_ * shape_.state_stride();
    memory.ranges = memory.total + max_queries_ * shape_.state_stride();
    memory.scales = memory.ranges + std::int64_t{2} * tile_subtiles * shape_.key_stride();
    memory.converted = memory.scales + tile_tokens;
    memory.codes = memory.converted + tile_floats();
    memory.turns = reinterpret_cast<fetch_turn*>(memory.converted + (1 + largest_code) * tile_floats());
    return memory;
  }

 private:
  static constexpr int largest_code = 4;  // floats

  [[nodiscard]] std::int64_t tile_floats() const noexcept {
    return std::int64_t{tile_tokens} * (greater(shape_.key_stride(), shape_.value_stride()) + subtile_tokens);
  }

  [[nodiscard]] std::int64_t scratch_floats() const noexcept {
    return max_queries_ * (shape_.key_stride() + tile_tokens + widest_vector + 2 * shape_.state_stride()) +
           std::int64_t{2} * tile_subtiles * shape_.key_stride() + tile_tokens + (2 + largest_code) * tile_floats();
  }

  /// Adjacent heads are adjacent in memory, and longer runs read faster. Token-major heads make a run of only one
  /// token, and read half as fast apart. But every thread needs work.
  [[nodiscard]] int heads_together(std::int64_t segments, int threads) const noexcept {
    const int channels_a_run = shape_.is_token_major ? 8192 : 2048;
    const std::int64_t tasks_a_thread = shape_.is_token_major ? 1 : 4;
    const std::int64_t affordable = segments * shape_.kv_heads / (tasks_a_thread * threads);
    const int wanted = ceil_div(channels_a_run, shape_.key_size + shape_.value_size);
    return static_cast<int>(std::clamp<std::int64_t>(affordable, 1, lesser(wanted, shape_.kv_heads)));
  }

  /// Cuts up all heads and `queries` of `whole`.
  [[KVCACHE_NOINLINE]] void add_units(const work_item& whole, std::int64_t queries, int max_heads) {
    if (queries == 0) return;
    constexpr int whole_groups = 12;  // for products of 4 queries and of 6
    const std::int64_t step = round_up(ceil_div(queries, ceil_div(queries, max_unit_queries)), whole_groups);
    const int heads = queries <= max_direct_queries ? max_heads : 1;
    for (int head = 0; head < shape_.kv_heads; head += heads) {
      for (std::int64_t first = 0; first < queries; first += step) {
        work_item& unit = units_.push_back(whole);
        unit.first_head = head;
        unit.heads = lesser(heads, shape_.kv_heads - head);
        unit.first_query = first;
        unit.queries = static_cast<int>(lesser(step, queries - first));
        unit.carried = whole.carried.of_head(head);
      }
    }
  }

  template <class Table>
  void find_keys(const Table& table, work_item& unit, std::int32_t shared_tokens) const noexcept {
    for (std::size_t index = 0; index < (shape_.staged_block != 0 ? 4U : 2U); ++index) {
      const auto part = static_cast<key_part>(index);
      unit.keys[index] = {greater(shape_.visible(table, unit.row, unit.first_query, part).begin, shared_tokens),
                          shape_.visible(table, unit.row, unit.first_query + unit.queries - 1, part).end};
    }
  }

  /// Makes the units' tasks, and room for their work.
  [[KVCACHE_NOINLINE]] void share_out(int threads) {
    max_queries_ = 0;
    for (const work_item& unit : units_) {
      max_queries_ = std::max<std::int64_t>(max_queries_, unit.states());
    }
    const std::int64_t first_cell = list_tasks(threads);
    const std::int64_t partials = place_cells(first_cell);
    workers_ = static_cast<int>(lesser(static_cast<std::size_t>(threads), tasks_.size()));
    floats_ = memory_.at_least<float>(workers_ * scratch_floats() + partials);
    if (shape_.has_bias)  // a tile that is skipped leaves its cells as they are
      std::fill_n(floats_ + workers_ * scratch_floats() + first_cell, partials - first_cell, 0.0F);
    if (counters_.size() <= units_.size()) counters_ = std::vector<std::atomic<int>>(2 * units_.size() + 1);
    for (std::size_t counter = 0; counter <= units_.size(); ++counter)
      counters_[counter].store(0, std::memory_order_relaxed);
  }

  /// Tasks shrink toward the end of the list, so that the threads finish together. Returns the floats
  /// that partial results need.
  std::int64_t list_tasks(int threads) {
    std::int64_t cost_left = 0;
    for (const work_item& unit : units_) cost_left += unit.cost();
    tasks_.clear();
    std::int64_t partials = 0;
    for (std::size_t index = 0; index < units_.size(); ++index) {
      work_item& unit = units_[index];
      const int segments = unit.segments();
      const std::int64_t segment_cost = unit.cost() / greater(1, segments);
      const std::int64_t unit_partials = std::int64_t{segments} * unit.states() * shape_.state_stride();
      const bool is_whole = threads == 1 || !can_afford_to_split(index, unit_partials, threads);
      unit.tasks = 0;
      int first = 0;
      do {
        const std::int64_t share =
            is_whole ? segments : std::max<std::int64_t>(1, cost_left / (2 * segment_cost * threads));
        const int end = static_cast<int>(std::min<std::int64_t>(segments, first + share));
        tasks_.push_back({index, first, end});
        cost_left -= (end - first) * segment_cost;
        first = end;
        ++unit.tasks;
      } while (first < segments);
      unit.first_partial = partials;
      if (unit.tasks > 1) partials += unit_partials;
    }
    return partials;
  }

  /// A unit that is split keeps a softmax for each segment, which for a prompt deep in a long context is megabytes. If
  /// whole units can keep the threads busy, only the last few are split.
  [[nodiscard]] bool can_afford_to_split(std::size_t index, std::int64_t unit_floats, int threads) const noexcept {
    constexpr std::int64_t max_floats = 16 << 20;
    const auto units = static_cast<std::int64_t>(units_.size());
    return units < std::int64_t{2} * threads ||
           unit_floats * lesser(units - static_cast<std::int64_t>(index), std::int64_t{2} * threads) <= max_floats;
  }

  /// Puts the cells after `floats` others, and returns the total.
  std::int64_t place_cells(std::int64_t floats) noexcept {
    if (!shape_.reports_mass) return floats;
    for (work_item& unit : units_) {
      if (unit.sharers != nullptr) continue;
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
  plain_list<work_item> units_;
  plain_list<work_task> tasks_;
  std::vector<std::atomic<int>> counters_;  // finished tasks of each unit, and then claimed tasks
  shared_prefixes prefixes_;
  growing_buffer memory_;
  float* floats_ = nullptr;
  std::int64_t max_queries_ = 0;
  int workers_ = 0;
};

}  // namespace kvcache::detail::cpu
