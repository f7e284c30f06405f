#include <algorithm>
#include <cmath>
#include <random>

#include "support/mask_rules.hpp"

namespace test {
namespace {

enum class order : std::uint8_t { ascending, runs, shuffled, interleaved, padded };

struct sequence {
  int length;
  int tokens;
};

/// The sequences' cells, among some that belong to none. Interleaving takes up to four sequences.
cells_spec place(const std::vector<sequence>& sequences, order kind, storage_kind storage = {}) {
  cells_spec spec{.storage = storage};
  int tokens = 0;
  for (const sequence& row : sequences) {
    const auto index = static_cast<int>(spec.rows.size());
    spec.rows.push_back({.table_row = index, .first_token = tokens, .tokens = row.tokens, .length = row.length});
    tokens += row.tokens;
    spec.cells = kind == order::interleaved ? std::max(spec.cells, 4 * row.length) : spec.cells + row.length + 3;
  }
  std::vector<std::int32_t> cells(static_cast<std::size_t>(spec.cells));
  std::iota(cells.begin(), cells.end(), 0);
  std::mt19937 dice(1);
  if (kind == order::shuffled) std::shuffle(cells.begin(), cells.end(), dice);
  for (std::size_t first = 0; kind == order::runs && first < cells.size(); first += 1 + dice() % 90) {
    std::rotate(cells.begin() + static_cast<std::ptrdiff_t>(first),
                cells.begin() + static_cast<std::ptrdiff_t>(first + dice() % (cells.size() - first)), cells.end());
  }

  std::size_t next = 1;
  for (const kvcache::batch_row& row : spec.rows) {
    auto& listed = spec.table.emplace_back();
    for (int key = 0; key < row.length; ++key) {
      listed.push_back(kind == order::interleaved ? 4 * key + row.table_row : cells[next++]);
      if (kind == order::padded && (key % 11 == 0 || (64 <= key && key < 200))) listed.back() = -1 - key % 2 * 1000;
    }
  }
  return spec;
}

std::span<const float> head_of(const std::vector<float>& values, int index, int width) {
  return std::span(values).subspan(static_cast<std::size_t>(index) * static_cast<std::size_t>(width),
                                   static_cast<std::size_t>(width));
}

/// Calls `visit(cell, bias)` for each key that the causal rule and the window leave. A negative cell is hidden.
void for_each_key(const cells_spec& spec, const attend_request& request, const kvcache::batch_row& row, int token,
                  int head, const auto& visit) {
  const int position = row.length - row.tokens + token;
  for (const int key : seen_by(request.is_causal ? position : row.length - 1, spec.window)) {
    const int cell = spec.table.at(static_cast<std::size_t>(row.table_row)).at(static_cast<std::size_t>(key));
    visit(std::max(cell, 0), cell < 0 ? -HUGE_VAL : request.bias(row.first_token + token, head, key, position - key));
  }
}

/// Noise, but NaN in every cell that no query sees.
planes make_values(const cells_spec& spec, const variant& way, const attend_request& request) {
  const auto width = static_cast<std::size_t>(spec.kv_heads) * static_cast<std::size_t>(spec.head_size);
  std::vector<bool> is_seen(static_cast<std::size_t>(spec.cells));
  for (const kvcache::batch_row& row : spec.rows) {
    for (int query = 0; query < row.tokens * spec.query_heads; ++query) {
      for_each_key(spec, request, row, query / spec.query_heads, query % spec.query_heads, [&](int cell, double bias) {
        if (bias != -HUGE_VAL) is_seen[static_cast<std::size_t>(cell)] = true;
      });
    }
  }
  planes values{as_stored(noise(is_seen.size() * width, 1), way.inputs),
                as_stored(noise(is_seen.size() * width, 2), way.inputs)};
  for (std::size_t i = 0; i < values.first.size(); ++i) {
    if (!is_seen[i / width]) values.first[i] = values.second[i] = NAN;
  }
  return values;
}

std::vector<float> stored(const std::vector<float>& values, int width, number format) {
  std::vector<float> result;
  for (int index = 0; index < std::ssize(values) / width; ++index) {
    const std::vector<float> head = as_stored(head_of(values, index, width), format);
    result.insert(result.end(), head.begin(), head.end());
  }
  return result;
}

void check(const cells_spec& spec, const variant& way, attend_request request = {}) {
  const int width = spec.head_size;
  const int queries = (spec.rows.back().first_token + spec.rows.back().tokens) * spec.query_heads;
  request.queries =
      as_stored(noise(static_cast<std::size_t>(queries) * static_cast<std::size_t>(width), 3), way.inputs);
  request.mask.fill(spec.rows);
  request.chosen.fill(spec.rows, spec.query_heads);
  const planes written = make_values(spec, way, request);
  const attend_result result = write_and_attend(spec, way, written, request);

  const planes held{stored(written.first, width, spec.storage.first),
                    stored(written.second, width, spec.storage.second)};
  for (const kvcache::batch_row& row : spec.rows) {
    for (int token = 0; token < row.tokens; ++token) {
      std::vector<double> expected;
      double worst_log_sum_exp = 0;
      for (int head = 0; head < spec.query_heads; ++head) {
        const int query = (row.first_token + token) * spec.query_heads + head;
        reference_softmax softmax({request.scale, request.soft_cap});
        for_each_key(spec, request, row, token, head, [&](int cell, double bias) {
          const int index = cell * spec.kv_heads + head / (spec.query_heads / spec.kv_heads);
          softmax.add(head_of(request.queries, query, width), head_of(held.first, index, width),
                      head_of(held.second, index, width), bias);
        });
        worst_log_sum_exp = std::max(
            worst_log_sum_exp, log_sum_exp_error(head_of(result.log_sum_exp, query, 1)[0], softmax.finish(expected)));
      }
      CAPTURE(way.name, spec.storage.first, spec.storage.second, row.table_row, token);
      REQUIRE(error_of(head_of(result.output, row.first_token + token, spec.query_heads * width), expected) <
              way.tolerance(spec.storage));
      REQUIRE(worst_log_sum_exp < way.tolerance(spec.storage));
    }
  }
}

const std::vector all_orders{order::ascending, order::runs, order::shuffled, order::interleaved, order::padded};

TEST_CASE("cells in any order equal the reference, in decoding and in prompts") {
  const order kind = GENERATE(from_range(all_orders));
  CAPTURE(kind);
  check(place({{1300, 1}, {1, 1}, {530, 20}, {45, 45}}, kind), GENERATE(from_range(variants())));
}

TEST_CASE("cells equal the reference in ggml's formats and in those with scales") {
  const order kind = GENERATE(order::runs, order::shuffled, order::padded);
  CAPTURE(kind);
  cells_spec spec = place({{600, 1}, {90, 3}, {37, 37}}, kind, cell_storage[GENERATE(1U, 2U, 3U, 4U, 5U)]);
  spec.kv_heads = kind == order::runs ? 2 : 1;
  check(spec, GENERATE(variants().front(), variants().back()));
}

TEST_CASE("cells equal the reference at other head ratios and sizes") {
  cells_spec spec = place({{150, 1}, {70, 18}}, order::runs, cell_storage[GENERATE(0U, 3U, 5U)]);
  std::tie(spec.query_heads, spec.kv_heads, spec.head_size) =
      GENERATE(table<int, int, int>({{9, 3, 32}, {3, 3, 96}, {8, 1, 128}, {2, 1, 256}}));
  CAPTURE(spec.query_heads, spec.kv_heads, spec.head_size);
  check(spec, variants().back());
}

TEST_CASE("cells take a window, a mask and ALiBi, which go by positions") {
  cells_spec spec = place({{700, 1}, {230, 20}}, GENERATE(order::shuffled, order::padded));
  spec.window = GENERATE(0, 50);
  check(spec, GENERATE(from_range(variants())),
        {.soft_cap = 5, .mask = {.rule = speckled, .heads = 4}, .alibi_slopes = alibi_slopes});
}

TEST_CASE("one row of all cells serves four sequences by its mask, as in a unified cache") {
  // A quarter of the cells are free, and so are those from 128 to 300.
  const auto rule = [](mask_place at) {
    const bool is_used = at.key / 4 % 4 != 3 && (at.key < 128 || at.key >= 300);
    return is_used && at.key % 4 == at.position % 4 ? negated_distance(at) / 4 : -INFINITY;
  };
  check(place({{560, GENERATE(4, 20)}}, order::ascending, GENERATE(from_range(cell_storage))), variants().back(),
        {.mask = {.rule = rule, .type = number::f16, .holds_distances = true},
         .alibi_slopes = alibi_slopes,
         .is_causal = false});
}

TEST_CASE("without the causal rule, a row may have more tokens than keys") {
  attend_request request{.is_causal = false};
  if (GENERATE(false, true)) request.alibi_slopes = alibi_slopes;
  check(place({{1, 2}, {21, 45}, {70, 3}}, order::shuffled), GENERATE(from_range(variants())), request);
}

TEST_CASE("a row whose cells are all negative gives zeros") {
  cells_spec spec = place({{40, 1}, {20, 20}, {9, 1}}, order::ascending, cell_storage[GENERATE(0U, 1U)]);
  for (const std::size_t row : {0U, 1U}) std::ranges::fill(spec.table[row], -1);
  check(spec, GENERATE(from_range(variants())));
}

TEST_CASE("a cell outside the layer, a row longer than its cells, and block_mass with cells are refused") {
  const variant way = GENERATE(from_range(variants()));
  const cells_spec good = place({{40, GENERATE(1, 20)}}, order::ascending);
  const std::vector<float> ones(static_cast<std::size_t>(good.cells) * 4 * 64, 1);
  write_and_attend(good, way, {ones, ones}, {.queries = ones});  // which also skips the case if there is no device
  const auto refusal = [&](const auto& change, const char* message) {
    cells_spec spec = good;
    change(spec);
    CHECK_THROWS_WITH(write_and_attend(spec, way, {ones, ones}, {.queries = ones}), ContainsSubstring(message));
  };
  refusal([](cells_spec& bad) { bad.table[0][17] = bad.cells; }, "table row");
  refusal([](cells_spec& bad) { bad.rows[0].length = 41; }, "table");
  refusal([](cells_spec& bad) { bad.masses = 40; }, "block_mass");
}

TEST_CASE("chosen keys among cells equal the reference, and those that no list has may hold NaN") {
  const storage_kind storage = GENERATE(from_range(cell_storage));
  const auto [kind, run_tokens] = GENERATE(table<order, int>({{order::padded, 1}, {order::runs, 16}}));
  check(place({{300, 1}, {70, 2}}, kind, storage), variants().back(),
        {.chosen = shuffled_lists(160 / run_tokens, 512 / run_tokens, 1, run_tokens)});
}

TEST_CASE("without causality, a row may have more tokens than keys") {
  check(place({{9, 40}, {1, 3}, {70, 71}}, order::runs), GENERATE(from_range(variants())), {.is_causal = false});
}

}  // namespace
}  // namespace test
