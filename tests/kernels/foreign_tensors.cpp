#include <algorithm>
#include <cmath>

#include "support/device.hpp"

namespace test {
namespace {

constexpr int width = 64;
constexpr int heads = 2;

foreign_spec layout_of(const std::string& name, int block_size) {
  const std::int64_t tile = std::int64_t{block_size} * width;
  foreign_spec spec{.query_heads = heads,
                    .kv_heads = heads,
                    .head_size = width,
                    .block_size = block_size,
                    .blocks = 12,
                    .block_stride = tile * 2 * heads,
                    .head_stride = tile,
                    .token_stride = width,
                    .value_offset = tile * heads,
                    .table = {},
                    .is_ragged = name != "vLLM",
                    .rows = {},
                    .slots = {}};
  if (name == "FlashInfer, token-major") {
    spec.head_stride = width;
    spec.token_stride = std::int64_t{heads} * width;
  } else if (name == "vLLM") {
    spec.head_stride = 2 * tile;
    spec.token_stride = std::int64_t{2} * width;
    spec.value_offset = width;
  }
  return spec;
}

std::span<const float> head_of(const std::vector<float>& values, int token, int head) {
  return std::span(values).subspan(static_cast<std::size_t>(token * heads + head) * width, width);
}

TEST_CASE("a view of an engine's own tensors ignores stale bytes, and an empty row is zeros") {
  const variant way = GENERATE(from_range(variants()));
  const int block_size = GENERATE(4, 6, 16);
  foreign_spec spec = layout_of(GENERATE("FlashInfer, token-major", "FlashInfer, head-major", "vLLM"), block_size);
  const std::vector lengths{5, 3, 7, 0};
  spec.table = {{9, 2}, {4}, {11, 0}, {}};
  for (std::size_t row = 0; row < lengths.size(); ++row) {
    const auto index = static_cast<int>(row);
    spec.rows.push_back({.table_row = index, .first_token = index, .tokens = 1, .length = lengths[row]});
    for (int position = 0; position < lengths[row]; ++position) {
      spec.slots.push_back(spec.table[row][static_cast<std::size_t>(position / block_size)] * block_size +
                           position % block_size);
    }
  }
  // Exact in every type of input.
  const auto values = [](std::size_t count, std::uint64_t seed) {
    return as_stored(as_stored(noise(count * heads * width, seed), number::f16), number::bf16);
  };
  const planes written{values(15, 1), values(15, 2)};
  const std::vector<float> queries = values(4, 3);
  const attend_result result = write_and_attend(spec, way, written, queries).attention;

  std::vector<double> expected;
  for (int row = 0, first = 0; row < 3; first += lengths[static_cast<std::size_t>(row++)]) {
    for (int head = 0; head < heads; ++head) {
      reference_softmax softmax;
      for (int token = first; token < first + lengths[static_cast<std::size_t>(row)]; ++token) {
        softmax.add(head_of(queries, row, head), head_of(written.first, token, head),
                    head_of(written.second, token, head));
      }
      softmax.finish(expected);
    }
  }
  CHECK(error_of(result.output, expected) < way.tolerance({}));
  CHECK(std::count(result.output.begin() + std::ssize(expected), result.output.end(), 0.0F) == heads * width);
  CHECK(result.log_sum_exp.back() == -INFINITY);
}

TEST_CASE("a slot of -1 is padding") {
  foreign_spec spec = layout_of("FlashInfer, token-major", 4);
  spec.table = {{0}};
  spec.slots = {2, -1, -1};
  const std::vector<float> ones(std::size_t{3} * heads * width, 1);
  const std::vector<float> memory = write_and_attend(spec, GENERATE(from_range(variants())), {ones, ones}, ones).memory;

  std::vector<std::int64_t> changed_slots;
  for (std::int64_t index = 0; index < std::ssize(memory); ++index) {
    if (std::isnan(memory[static_cast<std::size_t>(index)])) continue;
    changed_slots.push_back(index / spec.block_stride * 4 + index % spec.value_offset / spec.token_stride);
  }
  CHECK(changed_slots == std::vector<std::int64_t>(std::size_t{2} * heads * width, 2));
}

}  // namespace
}  // namespace test
