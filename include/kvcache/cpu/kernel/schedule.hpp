#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/cpu/kernel/key_tile.hpp"
#include "kvcache/cpu/page_buffer.hpp"

namespace kvcache::detail::cpu {

inline constexpr int widest_vector = 16;  // floats
inline constexpr int most_rows = 4;       // queries that a product takes at once
inline constexpr int most_unit_queries = 96;
/// Up to this many queries read a tile in place, as fast as memory allows. More share one conversion of it.
inline constexpr int most_direct_queries = 8;

struct attention_shape {
  int kv_heads;
  int group_size;  ///< Query heads for each KV head.
  int key_size;
  int value_size;
  int window;
  int staged_block;

  [[nodiscard]] position_range visible(const batch_row& row, std::int64_t query, key_part part) const noexcept {
    return visible_part(part, row.position(static_cast<std::int32_t>(query / group_size)), window, row.retention,
                        staged_block);
  }

  [[nodiscard]] int key_stride() const noexcept { return round_up(key_size, widest_vector); }
  [[nodiscard]] int value_stride() const noexcept { return round_up(value_size, widest_vector); }

  // One query's running softmax: the weighted values, a vector of partial sums of the weights, and
  // the largest logit in every lane of another.
  [[nodiscard]] int sum_offset() const noexcept { return value_stride(); }
  [[nodiscard]] int maximum_offset() const noexcept { return value_stride() + widest_vector; }
  [[nodiscard]] int state_stride() const noexcept { return value_stride() + 2 * widest_vector; }
};

[[nodiscard]] inline int segments_in(position_range range) noexcept {
  return range.empty() ? 0 : (range.end - 1) / segment_tokens - range.begin / segment_tokens + 1;
}

/// Queries of one sequence that read each key together, in each of a few adjacent KV heads. A head's
/// queries are numbered token × group size + place in the group.
struct work_unit {
  batch_row row;
  int first_head;
  int heads;
  std::int64_t first_query;
  int queries;                           ///< In each head.
  std::array<position_range, 4> keys{};  ///< [key_part]: all that any of them sees

  // When it is split between tasks: where their softmaxes, [segment][head][query], wait to be merged.
  int tasks = 1;
  std::int64_t first_partial = 0;

  [[nodiscard]] int states() const noexcept { return heads * queries; }
  /// Those of each part in turn.
  [[nodiscard]] int segments() const noexcept {
    int count = 0;
    for (const position_range part : keys) count += segments_in(part);
    return count;
  }
  [[nodiscard]] std::int64_t cost() const noexcept {
    std::int64_t tokens = tile_tokens;
    for (const position_range part : keys) tokens += part.empty() ? 0 : part.end - part.begin;
    return tokens * heads * (queries + 4);  // reading a key costs about 4 queries' arithmetic
  }
};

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
  void plan(const attention_shape& shape, array_ref<const batch_row> rows, int threads) {
    shape_ = shape;
    list_units(rows, heads_together(rows, threads));
    const std::int64_t partials = list_tasks(threads);
    workers_ = static_cast<int>(std::min(static_cast<std::size_t>(threads), tasks_.size()));

    const auto bytes = static_cast<std::size_t>(workers_ * scratch_floats() + partials) * sizeof(float);
    if (memory_.size() < bytes) memory_ = page_buffer(2 * bytes);
    if (counters_.size() <= units_.size()) counters_ = std::vector<std::atomic<int>>(2 * units_.size() + 1);
    for (std::size_t counter = 0; counter <= units_.size(); ++counter)
      counters_[counter].store(0, std::memory_order_relaxed);
  }

  [[nodiscard]] const attention_shape& shape() const noexcept { return shape_; }
  [[nodiscard]] int workers() const noexcept { return workers_; }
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
  [[nodiscard]] int heads_together(array_ref<const batch_row> rows, int threads) const noexcept {
    constexpr int channels_a_run = 1024;
    std::int64_t segments = 0;
    for (const batch_row& row : rows) {
      if (row.tokens > 0) segments += segments_in(visible_from(row.length - 1, shape_.window, row.retention).recent);
    }
    const std::int64_t affordable = segments * shape_.kv_heads / (std::int64_t{4} * threads);
    const int wanted = ceil_div(channels_a_run, shape_.key_size + shape_.value_size);
    return static_cast<int>(std::clamp<std::int64_t>(affordable, 1, std::min(wanted, shape_.kv_heads)));
  }

  void list_units(array_ref<const batch_row> rows, int most_heads_together) {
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
            unit.keys[index] = {shape_.visible(row, first, part).begin, shape_.visible(row, end - 1, part).end};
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

  attention_shape shape_{};
  std::vector<work_unit> units_;
  std::vector<work_task> tasks_;
  std::vector<std::atomic<int>> counters_;  // finished tasks of each unit, and then claimed tasks
  page_buffer memory_;
  std::int64_t most_queries_ = 0;
  int workers_ = 0;
};

}  // namespace kvcache::detail::cpu
