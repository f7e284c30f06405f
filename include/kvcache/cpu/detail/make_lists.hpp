#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/cpu_context.hpp"
#include "kvcache/cpu/detail/kernel/batch_lists.hpp"
#include "kvcache/cpu/detail/kernel/summary_tasks.hpp"
#include "kvcache/cpu/detail/simd/all.hpp"
#include "kvcache/view/summary_view.hpp"

// Fills a call's `batch_lists` before its attention runs.

namespace kvcache::detail::cpu {

/// Scores with a summary's own `score`.
template <class Summary>
void score_summaries(const scoring_task& task) noexcept {
  const attention_shape& shape = task.shape;
  for (int head = 0; head < shape.kv_heads * shape.group_size; ++head) {
    portable::read_head(task.arguments.queries, task.token, head, shape.key_size, task.queries,
                        task.arguments.scale * ln_2);
    const std::int64_t offset = head / shape.group_size * task.head_bytes;
    float* score = task.scores + head * task.score_stride;
    for (const std::byte* const summary : task.summaries)
      *score++ = log2_e * Summary::score(task.queries, shape.key_size, summary + offset);
  }
}

template <class Summary>
[[nodiscard]] auto* scoring_kernel([[maybe_unused]] instruction_set instructions) noexcept {
  if constexpr (std::is_same_v<Summary, two_centroids>) {
#ifdef KVCACHE_X86_64
    if (has_integer_extension(instructions)) return &avx512::vnni::score_centroids<avx512::vnni::byte_centroid_product>;
    if (instructions != instruction_set::portable) return &avx2::score_centroids<avx2::short_centroid_product>;
#elif defined(__aarch64__)
    if (instructions == instruction_set::neon) return &neon::score_centroids<neon::float_centroid_product>;
#endif
    return &portable::score_centroids<portable::float_centroid_product>;
  } else {
    return &score_summaries<Summary>;
  }
}

[[nodiscard]] inline auto* choosing_kernel([[maybe_unused]] instruction_set instructions) noexcept {
#ifdef KVCACHE_X86_64
  if (instructions == instruction_set::avx512) return &avx512::choose_runs;
  if (instructions == instruction_set::avx2) return &avx2::choose_runs;
#elif defined(__aarch64__)
  if (instructions == instruction_set::neon) return &neon::choose_runs;
#endif
  return &portable::choose_runs;
}

/// Calls `run(task, worker)` for each of `count` tasks.
void share_out(const cpu_context& context, std::int64_t count, const auto& run) {
  std::atomic<std::int64_t> next = 0;
  context.parallel_for(static_cast<int>(lesser(count, context.threads())), [&](int worker) {
    for (std::int64_t task = next++; task < count; task = next++) run(task, worker);
  });
}

inline void sort_lists(cpu_context& context, const key_lists& chosen) {
  const batch_lists& lists = schedule_of(context).lists();
  auto* const spare =
      schedule_of(context).memory().at_least<std::int32_t>(std::int64_t{context.threads()} * chosen.count);
  share_out(context, lists.tokens().size() * chosen.heads, [&](std::int64_t task, std::int64_t worker) {
    const listed_token& token = lists.tokens()[task / chosen.heads];
    const auto head = static_cast<int>(task % chosen.heads);
    lists.make(token, head, [&](std::int32_t* runs) {
      return sort_runs({chosen.of(token.row->first_token + token.token, head), chosen.count},
                       ceil_div(token.row->length, chosen.run_tokens), runs, spare + worker * chosen.count);
    });
  });
}

/// Makes the lists of selective reading. Tokens go in *waves*, which bound the memory that their scores take. Threads
/// first score a wave by ranges of runs, so that each reads whole blocks of summaries, and then choose by KV heads.
template <class Table>
class run_selector {
 public:
  run_selector(cpu_context& context, const Table& table, const summary_view& summaries,
               const attend_arguments& arguments, const attention_shape& shape, summary_kernels kernels) noexcept
      : context_(context),
        lists_(schedule_of(context).lists()),
        table_(table),
        summaries_(summaries),
        arguments_(arguments),
        shape_(shape),
        kernels_(kernels),
        heads_(std::int64_t{shape.kv_heads} * shape.group_size) {}

  void run() {
    constexpr std::int64_t wave_floats = 1 << 18;
    const array_ref<const listed_token> tokens = lists_.tokens();
    for (const listed_token& token : tokens) stride_ = greater(stride_, stride_of(token));
    const std::int64_t wave = std::clamp<std::int64_t>(wave_floats / (heads_ * stride_), 1, tokens.size());
    const std::int64_t query_floats = heads_ * (shape_.key_stride() + widest_vector);
    auto* const queries = schedule_of(context_).memory().template at_least<float>(context_.threads() * query_floats +
                                                                                  wave * heads_ * stride_);
    float* const scores = queries + context_.threads() * query_floats;
    const std::int64_t ranges = ceil_div(stride_, scoring_runs);

    for (std::int64_t first = 0; first < tokens.size(); first += wave) {
      const std::int64_t count = lesser(wave, tokens.size() - first);
      share_out(context_, count * ranges, [&](std::int64_t task, int worker) {
        score(tokens[first + task % count], task / count * scoring_runs, scores + task % count * heads_ * stride_,
              queries + worker * query_floats);
      });
      share_out(context_, count * shape_.kv_heads, [&](std::int64_t task, int /*worker*/) {
        const std::int64_t index = task / shape_.kv_heads;
        choose(tokens[first + index], static_cast<int>(task % shape_.kv_heads), scores + index * heads_ * stride_);
      });
    }
  }

 private:
  [[nodiscard]] static std::int64_t stride_of(const listed_token& token) noexcept {
    return round_up(token.selection.first_recent, widest_vector);
  }

  // NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes to both
  void score(const listed_token& token, std::int64_t first_run, float* scores, float* queries) const noexcept {
    const std::int64_t count = lesser(stride_of(token) - first_run, scoring_runs);
    if (count <= 0) return;
    const std::byte* found[scoring_runs];
    auto entry = static_cast<std::int32_t>(first_run / summaries_.runs);
    auto run = static_cast<int>(first_run % summaries_.runs);
    for (std::int64_t i = 0; i < count; ++i) {
      found[i] = summaries_.at(table_.entry(token.row->table_row, entry).block, 0, run);
      if (first_run + i + 1 < token.selection.first_recent && ++run == summaries_.runs) {
        run = 0;
        ++entry;
      }
    }
    kernels_.score({.arguments = arguments_,
                    .shape = shape_,
                    .token = token.row->first_token + token.token,
                    .summaries = {found, count},
                    .head_bytes = std::int64_t{summaries_.runs} * summaries_.bytes,
                    .scores = scores + first_run,
                    .score_stride = stride_of(token),
                    .queries = queries});
  }

  // NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes to the scores
  void choose(const listed_token& token, int kv_head, float* scores) const noexcept {
    const std::int64_t first_head = std::int64_t{kv_head} * shape_.group_size;
    const logit_bias& bias = arguments_.bias;
    const choosing_task task{.selection = token.selection,
                             .position = arguments_.causality.path(*token.row, token.token).position,
                             .group_size = shape_.group_size,
                             .slopes = bias.slopes == nullptr ? nullptr : bias.slopes + first_head,
                             .scores = scores + first_head * stride_of(token),
                             .score_stride = stride_of(token)};
    lists_.make(token, kv_head, [&](std::int32_t* runs) { return kernels_.choose(task, runs); });
  }

  cpu_context& context_;
  const batch_lists& lists_;
  const Table& table_;
  const summary_view& summaries_;
  const attend_arguments& arguments_;
  const attention_shape& shape_;
  summary_kernels kernels_;
  std::int64_t heads_;
  std::int64_t stride_ = 0;  // the most of any token
};

/// Adds to `reads`, which is [block], the keys that each KV head reads through its lists.
template <class Table>
void count_reads(const Table& table, const batch_lists& lists, const attention_shape& shape,
                 array_ref<float> reads) noexcept {
  const auto heads = static_cast<float>(lists.heads() == 1 ? shape.kv_heads : 1);
  const auto add = [&](std::int32_t table_row, position_range keys) {
    for (int count = 0; !keys.empty(); keys.begin += count) {
      count = lesser(keys.end - keys.begin, shape.block_size - keys.begin % shape.block_size);
      const block_id block = block_at(table, table_row, keys.begin, shape.block_size);
      if (index_of(block) >= 0) reads[index_of(block)] += heads * static_cast<float>(count);
    }
  };
  for (const listed_token& token : lists.tokens()) {
    for (const key_part part : {key_part::sinks, key_part::recent}) {
      const position_range seen = shape.causality.visible(*token.row, token.token, part, shape.span, 0);
      for (int head = 0; !seen.empty() && head < lists.heads(); ++head) {
        const key_list list = lists.of(token, head);
        for (const std::int32_t run : list.runs) {
          const std::int32_t begin = run * list.run_tokens;
          add(token.row->table_row, intersect(seen, {begin, begin + lesser(list.run_tokens, seen.end - begin)}));
        }
      }
    }
  }
}

template <class Layer>
void make_lists(cpu_context& context, const Layer& layer, const batch_view& batch, const attend_arguments& arguments,
                const attention_shape& shape) {
  const summary_view& summaries = layer.summaries;
  batch_lists& lists = schedule_of(context).lists();
  lists.plan(batch.rows, arguments.chosen, arguments.causality, summaries.reading, shape.kv_heads, shape.staged_block);
  if (lists.tokens().empty()) return;
  for (const listed_token& token : lists.tokens()) {
    require(!shape.reports_mass || token.row->mass.tokens == 0, "table row ", token.row->table_row,
            " cannot report block_mass, since it reads chosen keys");
  }
  require(batch.block_reads.empty() || batch.block_reads.size() >= layer.blocks, "block_reads has ",
          batch.block_reads.size(), " elements, too few for ", layer.blocks, " blocks");
  if (!arguments.chosen.empty()) {
    sort_lists(context, arguments.chosen);
  } else {
    run_selector(context, layer.table, summaries, arguments, shape,
                 {scoring_kernel<summary_of<typename Layer::storage>>(context.instructions()),
                  choosing_kernel(context.instructions())})
        .run();
  }
  if (!batch.block_reads.empty()) count_reads(layer.table, lists, shape, batch.block_reads);
}

}  // namespace kvcache::detail::cpu
