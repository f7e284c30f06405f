#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cpu/detail/kernel/batch_lists.hpp"
#include "kvcache/cpu/detail/kernel/prefetcher.hpp"
#include "kvcache/cpu/detail/kernel/shared_prefixes.hpp"
#include "kvcache/cpu/detail/kernel/work_item.hpp"
#include "kvcache/cpu/detail/page_buffer.hpp"

namespace kvcache::detail::cpu {

/// What a thread claims at once: a range of one work item's segments.
struct work_task {
  std::size_t item;
  int first_segment;
  int end_segment;
};

/// One thread's working memory.
struct scratch {
  float* queries;                 ///< [head][query][key_stride]
  float* logits;                  ///< [query][tile_tokens], and then the weights
  float* corrections;             ///< [query][widest_vector]
  float* segment;                 ///< [head][query][state_stride]
  float* total;                   ///< [head][query][state_stride]
  float* converted;               ///< A tile of one plane, as floats.
  float* ranges;                  ///< [subtile][step or centre][key_stride], for staged keys
  float* scales;                  ///< [tile_tokens]
  prefetch_step* prefetch_steps;  ///< The lists of both prefetchers.
  void* codes;                    ///< A tile of keys, transposed.
};

/// Cuts a batch into tasks of even size for threads to claim, and holds the memory that they need. A batch is
/// run in two rounds: first the prefixes that rows share, and then each row's other keys.
class schedule {
 public:
  /// Plans the first round. Returns false if no rows share a prefix, and then there is nothing to run.
  template <class Table>
  bool plan_prefixes(const attention_shape& shape, const Table& table, array_ref<const batch_row> rows, int threads) {
    shape_ = shape;
    prefixes_.find(shape, table, rows);
    if (prefixes_.prefixes().empty()) return false;
    items_.clear();
    for (const shared_prefixes::prefix& prefix : prefixes_.prefixes()) {
      work_item whole{.row = prefix.row, .sharers = prefixes_.queries_of(prefix)};
      whole.keys[static_cast<std::size_t>(key_part::recent)] = {0, prefix.tokens};
      add_items(whole, static_cast<std::int64_t>(prefix.queries),
                heads_together(prefix.tokens / segment_tokens, threads));
    }
    make_tasks(threads);
    return true;
  }

  template <class Table>
  void plan_rows(const Table& table, array_ref<const batch_row> rows, int threads) {
    std::int64_t segments = 0;
    for (const batch_row& row : rows) {
      if (row.tokens > 0 && !shape_.has_chosen_keys)
        segments += segments_in(shape_.visible(table, row, 0, key_part::recent));
    }
    items_.clear();
    // The heads in an item change as rows grow, and a steady decode step must not allocate.
    items_.reserve(static_cast<std::size_t>(rows.size() * shape_.kv_heads));
    const int heads = heads_together(segments, threads);
    const listed_token* listed = lists_.tokens().begin();
    for (std::int64_t index = 0; index < rows.size(); ++index) {
      const batch_row& row = rows[index];
      const shared_prefixes::share share = prefixes_.share_of(index);
      std::int32_t done = 0;
      for (; listed != lists_.tokens().end() && listed->row == &row; done = listed++->token + 1) {
        add_tokens(table, row, {done, listed->token}, share, heads);
        add_listed(*listed, threads);
      }
      add_tokens(table, row, {done, row.tokens}, share, heads);
    }
    make_tasks(threads);
  }

  /// The scratch memory, which `write` borrows between calls of `attend`.
  [[nodiscard]] growing_buffer& memory() noexcept { return memory_; }

  /// Fill these before planning.
  [[nodiscard]] batch_lists& lists() noexcept { return lists_; }

  [[nodiscard]] const attention_shape& shape() const noexcept { return shape_; }
  [[nodiscard]] int workers() const noexcept { return workers_; }
  [[nodiscard]] array_ref<const work_item> items() const noexcept { return items_; }
  [[nodiscard]] const work_item& item_of(const work_task& task) const noexcept { return items_[task.item]; }

  /// Takes the next task for the calling thread. Null when none is left.
  [[nodiscard]] const work_task* claim() noexcept {
    const auto next = static_cast<std::size_t>(counters_[items_.size()]++);
    return next < tasks_.size() ? &tasks_[next] : nullptr;
  }

  /// Marks a task as done. Returns true for the last of an item's tasks, whose thread then merges the partial results.
  [[nodiscard]] bool finish(const work_task& task) noexcept { return ++counters_[task.item] == item_of(task).tasks; }

  [[nodiscard]] float* partial(const work_item& item, int segment) const noexcept {
    return floats_ + workers_ * scratch_floats() + item.first_partial +
           std::int64_t{segment} * item.states() * shape_.state_stride();
  }

  /// One query's bins of attention mass. `observed` counts from the item's first query that reports mass.
  [[nodiscard]] float* bins(const work_item& item, int head_index, int observed) const noexcept {
    return floats_ + workers_ * scratch_floats() + item.first_bin +
           (std::int64_t{head_index} * item.observed + observed) * 2 * item.bins;
  }

  [[nodiscard]] scratch scratch_of(int worker) const noexcept {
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
    memory.prefetch_steps = reinterpret_cast<prefetch_step*>(memory.converted + (1 + largest_code) * tile_floats());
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

  /// How many KV heads a work item should cover. Adjacent heads are adjacent in memory, and longer runs read faster:
  /// token-major heads read half as fast one at a time. The limit is that every thread needs work.
  [[nodiscard]] int heads_together(std::int64_t segments, int threads) const noexcept {
    const int channels_per_run = shape_.is_token_major ? 8192 : 2048;
    const std::int64_t tasks_per_thread = shape_.is_token_major ? 1 : 4;
    const std::int64_t affordable = segments * shape_.kv_heads / (tasks_per_thread * threads);
    const int wanted = ceil_div(channels_per_run, shape_.key_size + shape_.value_size);
    return static_cast<int>(std::clamp<std::int64_t>(affordable, 1, lesser(wanted, shape_.kv_heads)));
  }

  /// Cuts `whole` into work items that together cover every KV head and all its `queries`.
  void add_items(const work_item& whole, std::int64_t queries, int max_heads) {
    if (queries == 0) return;
    constexpr int whole_groups = 12;  // for products of 4 queries and of 6
    const std::int64_t step = round_up(ceil_div(queries, ceil_div(queries, max_item_queries)), whole_groups);
    const int heads = queries <= max_direct_queries ? max_heads : 1;
    for (int head = 0; head < shape_.kv_heads; head += heads) {
      for (std::int64_t first = 0; first < queries; first += step) {
        work_item& item = items_.emplace_back(whole);
        item.first_head = head;
        item.heads = lesser(heads, shape_.kv_heads - head);
        item.first_query += first;
        item.queries = static_cast<int>(lesser(step, queries - first));
        item.carried = whole.carried.of_head(head);
      }
    }
  }

  /// Adds the work items of some tokens of a row, which have no lists.
  template <class Table>
  void add_tokens(const Table& table, const batch_row& row, position_range tokens, const shared_prefixes::share& share,
                  int max_heads) {
    const std::size_t first = items_.size();
    add_items({.row = row, .first_query = std::int64_t{tokens.begin} * shape_.group_size, .carried = share.carried},
              std::int64_t{tokens.end - tokens.begin} * shape_.group_size, max_heads);
    for (std::size_t added = first; added < items_.size(); ++added) find_keys(table, items_[added], share.tokens);
  }

  void add_listed(const listed_token& token, int threads) {
    const std::size_t first = items_.size();
    const key_list any = lists_.of(token, 0);
    const std::int64_t segments = lists_.tokens().size() * (any.runs.size() * any.run_tokens / segment_tokens);
    add_items({.row = *token.row, .first_query = std::int64_t{token.token} * shape_.group_size}, shape_.group_size,
              lists_.heads() == 1 ? heads_together(segments, threads) : 1);
    for (std::size_t added = first; added < items_.size(); ++added) {
      work_item& item = items_[added];
      item.list = lists_.of(token, item.first_head);
      for (std::size_t part = 0; part < item.keys.size(); ++part) {
        item.keys[part] = item.list.numbers(shape_.causality.visible(item.row, token.token, static_cast<key_part>(part),
                                                                     shape_.span, shape_.staged_block));
      }
    }
  }

  template <class Table>
  void find_keys(const Table& table, work_item& item, std::int32_t shared_tokens) const noexcept {
    for (std::size_t index = 0; index < (shape_.staged_block != 0 ? 4U : 2U); ++index) {
      const auto part = static_cast<key_part>(index);
      item.keys[index] = {greater(shape_.visible(table, item.row, item.first_query, part).begin, shared_tokens),
                          shape_.visible(table, item.row, item.first_query + item.queries - 1, part).end};
    }
  }

  /// Cuts the work items into tasks, and sizes the scratch memory and the counters for them.
  void make_tasks(int threads) {
    max_queries_ = 0;
    for (const work_item& item : items_) {
      max_queries_ = std::max<std::int64_t>(max_queries_, item.states());
    }
    const std::int64_t first_bin = list_tasks(threads);
    const std::int64_t partials = place_bins(first_bin);
    workers_ = static_cast<int>(lesser(static_cast<std::size_t>(threads), tasks_.size()));
    floats_ = memory_.at_least<float>(workers_ * scratch_floats() + partials);
    if (shape_.has_bias)  // a tile that the mask hides never writes its bins
      std::fill_n(floats_ + workers_ * scratch_floats() + first_bin, partials - first_bin, 0.0F);
    if (counters_.size() <= items_.size()) counters_ = std::vector<std::atomic<int>>(2 * items_.size() + 1);
    for (std::size_t counter = 0; counter <= items_.size(); ++counter)
      counters_[counter].store(0, std::memory_order_relaxed);
  }

  /// Tasks shrink toward the end of the list, so that the threads finish together. Returns the floats
  /// that partial results need.
  std::int64_t list_tasks(int threads) {
    std::int64_t cost_left = 0;
    for (const work_item& item : items_) cost_left += item.cost();
    tasks_.clear();
    // Splitting adds tasks only with the logarithm of the rows' lengths, so this leaves room for them to grow.
    tasks_.reserve(items_.capacity() + 32 * static_cast<std::size_t>(threads));
    std::int64_t partials = 0;
    for (std::size_t index = 0; index < items_.size(); ++index) {
      work_item& item = items_[index];
      const int segments = item.segments();
      const std::int64_t segment_cost = item.cost() / greater(1, segments);
      const std::int64_t item_partials = std::int64_t{segments} * item.states() * shape_.state_stride();
      const bool is_whole = threads == 1 || !can_afford_to_split(index, item_partials, threads);
      item.tasks = 0;
      int first = 0;
      do {
        const std::int64_t share =
            is_whole ? segments : std::max<std::int64_t>(1, cost_left / (2 * segment_cost * threads));
        const int end = static_cast<int>(std::min<std::int64_t>(segments, first + share));
        tasks_.push_back({index, first, end});
        cost_left -= (end - first) * segment_cost;
        first = end;
        ++item.tasks;
      } while (first < segments);
      item.first_partial = partials;
      if (item.tasks > 1) partials += item_partials;
    }
    return partials;
  }

  /// A work item that is split keeps a softmax for each segment, which takes megabytes for a prompt deep in a long
  /// context. So if whole items can keep the threads busy, only the last few are split.
  [[nodiscard]] bool can_afford_to_split(std::size_t index, std::int64_t item_floats, int threads) const noexcept {
    constexpr std::int64_t max_floats = 16 << 20;
    const auto items = static_cast<std::int64_t>(items_.size());
    return items < std::int64_t{2} * threads ||
           item_floats * lesser(items - static_cast<std::int64_t>(index), std::int64_t{2} * threads) <= max_floats;
  }

  /// Places the bins of attention mass after the first `floats` floats of scratch memory, and returns the new total.
  std::int64_t place_bins(std::int64_t floats) noexcept {
    if (!shape_.reports_mass) return floats;
    for (work_item& item : items_) {
      if (item.sees_all_keys()) continue;
      const std::int64_t unobserved = std::int64_t{item.row.tokens - item.row.mass.tokens} * shape_.group_size;
      item.observed =
          static_cast<int>(std::clamp<std::int64_t>(item.first_query + item.queries - unobserved, 0, item.queries));
      for (const position_range part : item.keys) item.bins += shape_.bins_in(part);
      item.bins = round_up(item.bins, widest_vector);
      item.first_bin = floats;
      floats += std::int64_t{item.heads} * item.observed * 2 * item.bins;
    }
    return floats;
  }

  attention_shape shape_{};
  std::vector<work_item> items_;
  std::vector<work_task> tasks_;
  std::vector<std::atomic<int>> counters_;  // finished tasks of each item, and then the tasks claimed so far
  shared_prefixes prefixes_;
  batch_lists lists_;
  growing_buffer memory_;
  float* floats_ = nullptr;
  std::int64_t max_queries_ = 0;
  int workers_ = 0;
};

}  // namespace kvcache::detail::cpu
