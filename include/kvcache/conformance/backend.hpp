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

  const auto holds = [&]<class T>(const T* memory, const std::vector<T>& expected) {
    std::vector<std::byte> found(expected.size() * sizeof(T));
    copy(found.data(), memory, found.size());
    return std::memcmp(found.data(), expected.data(), found.size()) == 0;
  };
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
}

}  // namespace kvcache::conformance
