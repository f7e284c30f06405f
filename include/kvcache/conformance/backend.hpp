#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#include "kvcache/conformance/support.hpp"
#include "kvcache/view/backend.hpp"

namespace kvcache::detail {

template <class T>
[[nodiscard]] bool holds(const auto& copy, const T* memory, const std::vector<T>& expected) {
  std::vector<std::byte> found(expected.size() * sizeof(T));
  copy(found.data(), memory, found.size());
  return std::memcmp(found.data(), expected.data(), found.size()) == 0;
}

/// Block 0 is copied to block 1, and then zeroed if the back end does that.
template <class Backend>
void check_additions(const auto& copy) {
  constexpr std::size_t bytes = 32;
  const std::vector<layer_place> places(1);
  Backend backend(backend_shape{.blocks = 2,
                                .block_bytes = bytes,
                                .table_words = table_edit::line_words,
                                .places = places,
                                .groups = 1,
                                .most_rows = 1,
                                .most_tokens = 2,
                                .state_parts = whole_plan_backend<Backend> ? 1 : 0,
                                .summary_bytes = summary_backend<Backend> ? bytes : 0});
  const std::vector<std::byte> filled(bytes, std::byte{7});
  const std::vector<std::byte> zeros(bytes);
  const auto fill = [&](std::byte* blocks) {
    copy(blocks, filled.data(), bytes);
    copy(blocks + bytes, zeros.data(), bytes);
  };
  fill(backend.pool());
  if constexpr (summary_backend<Backend>) fill(backend.summaries());

  step_plan plan;
  plan.copies = {{block_id{0}, block_id{1}}};
  plan.sequences = {{.index = 0, .generation = 1}};
  plan.rows = {{.tokens = 2, .length = 2}};
  plan.positions = plan.sink_positions = {0, 0};
  plan.slots = {0, 1};
  if constexpr (whole_plan_backend<Backend>) {
    plan.state_parts = 1;
    plan.state_blocks = {block_id{1}, block_id{0}};
    plan.zeroed_blocks = {block_id{0}};
    plan.ancestors = {1, 2};
    plan.mask_positions = {1, 1};
    plan.encoder_rows = {{.tokens = 2, .length = 9}};
  }
  [[maybe_unused]] const batch_view batch = backend.apply(plan);

  if constexpr (summary_backend<Backend>)
    expect(holds(copy, backend.summaries() + bytes, filled), "a copy left out its block's summaries");
  if constexpr (whole_plan_backend<Backend>) {
    expect(holds(copy, backend.pool(), zeros) && holds(copy, backend.pool() + bytes, filled),
           "zeroed_blocks must be cleared, after the copies");
    const auto has = [&](const auto& array, const auto& expected) {
      return array.size() >= std::ssize(expected) && holds(copy, array.data(), expected);
    };
    expect(batch.state_parts == 1 && has(batch.state_blocks, plan.state_blocks) &&
               has(batch.ancestors, plan.ancestors) && has(batch.mask_positions, plan.mask_positions) &&
               has(batch.encoder_rows, plan.encoder_rows),
           "the batch's states, ancestors, mask positions or encoder rows differ from the plan's");
  }
}

}  // namespace kvcache::detail

namespace kvcache::conformance {

/// Copies bytes to or from a back end's memory. It must first wait for the work that the back end has queued.
using copy_function = std::function<void(void* to, const void* from, std::size_t bytes)>;

/// Applies plans with random copies, table edits and batches, and reads the results back. Throws `failure`.
template <cache_backend Backend>
void check_backend(const copy_function& copy = [](void* to, const void* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
}) {
  using detail::expect;
  constexpr std::size_t blocks = 8;
  constexpr std::size_t block_bytes = 48;
  constexpr int lines = 4;
  const std::vector<layer_place> places{{.group = 0, .index = 0, .window = 0}, {.group = 1, .index = 0, .window = 9}};
  Backend first(backend_shape{.blocks = blocks,
                              .block_bytes = block_bytes,
                              .table_words = std::int64_t{lines} * table_edit::line_words,
                              .places = places,
                              .groups = 2,
                              .most_rows = 2,
                              .most_tokens = 6});
  const std::byte* const pool = first.pool();
  Backend backend = std::move(first);
  expect(backend.pool() == pool, "the pool moved with the back end");

  const auto holds = [&](const auto* memory, const auto& expected) { return detail::holds(copy, memory, expected); };
  expect(holds(backend.places(), places), "places() differs from the shape's places");

  detail::seeded_random random;
  std::vector<std::byte> bytes(blocks * block_bytes);
  std::vector<std::int32_t> words(std::size_t{lines} * table_edit::line_words);
  for (int step = 0; step < 20; ++step) {
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random.below(256));
    copy(backend.pool(), bytes.data(), bytes.size());

    step_plan plan;
    for (std::size_t to = blocks / 2 + random.below(blocks / 2 + 1); to < blocks; ++to) {
      const std::size_t from = random.below(blocks / 2);
      plan.copies.push_back({static_cast<block_id>(from), static_cast<block_id>(to)});
      std::copy_n(&bytes[from * block_bytes], block_bytes, &bytes[to * block_bytes]);
    }
    table_edit& edit = plan.table_edits.emplace_back();
    edit.first_word = std::int64_t{random.below(lines)} * table_edit::line_words;
    for (std::int32_t& word : edit.words) word = random.below(1000);
    std::copy_n(edit.words, table_edit::line_words, words.begin() + edit.first_word);

    plan.rows = {{.table_row = 1, .first_token = 0, .tokens = 1 + random.below(6), .length = 10 + step}};
    plan.sequences = {{.index = 1, .generation = 1}};
    for (std::int32_t token = 0; token < plan.rows[0].tokens; ++token) {
      plan.positions.push_back(plan.rows[0].cache_position(token));
      plan.sink_positions.push_back(token);
      plan.slots.insert(plan.slots.end(), {random.below(100), random.below(100)});
    }

    const batch_view batch = backend.apply(plan);
    expect(holds(backend.pool(), bytes), "the pool differs from the result of the plan's copies");
    expect(holds(backend.table_words(), words), "the tables differ from the result of the plan's edits");
    expect(batch.groups == 2 && !batch.rows.empty() && batch.tokens() >= plan.rows[0].tokens,
           "the batch is smaller than the plan");
    plan.rows.resize(static_cast<std::size_t>(batch.rows.size()));
    plan.slots.resize(static_cast<std::size_t>(batch.slots.size()), -1);
    expect(holds(batch.rows.data(), plan.rows) && holds(batch.slots.data(), plan.slots),
           "the batch's rows or slots differ from the plan's, or from padding");
    expect(holds(batch.positions.data(), plan.positions) && holds(batch.sink_positions.data(), plan.sink_positions),
           "the batch's positions differ from the plan's");
  }
  if constexpr (whole_plan_backend<Backend> || summary_backend<Backend>) detail::check_additions<Backend>(copy);
}

}  // namespace kvcache::conformance
