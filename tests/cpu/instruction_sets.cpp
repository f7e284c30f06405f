// Checks every instruction set that the CPU has, and prints their names and extensions. It needs no test framework, so
// that test_instruction_sets.py can build it for other CPUs.

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <kvcache/interop/ggml.hpp>
#include <kvcache/kvcache.hpp>
#include <numeric>

#include "support/reference.hpp"

namespace {

using namespace kvcache;

struct trial {
  instruction_set set;
  block_layout layout;
  int group;  // query heads for each of two KV heads
  int width;
  int block_size;

  [[nodiscard]] bool hides(int token) const { return group % 4 == 3 && token < 64 && token % 7 == 3; }

  void expect(bool holds, const char* what) const {
    if (holds) return;
    std::cerr << name_of(set) << ", layout " << static_cast<int>(layout) << ", group " << group << ", width " << width
              << ", block " << block_size << ": " << what << '\n';
    std::exit(1);
  }
};

constexpr int tokens = 150;

std::size_t size_of(int count) { return static_cast<std::size_t>(count); }

/// A cache with one prompt written, whose last token is the batch.
template <class Storage>
struct filled {
  std::vector<float> memory = std::vector<float>(1 << 18);
  cpu_context cpu;
  cache<Storage> held;
  batch_view batch;

  filled(const trial& chosen, instruction_set set, std::span<const float> values)
      : cpu(1, set),
        held({.model = {.layers = 1, .query_heads = 2 * chosen.group, .kv_heads = 2, .head_size = chosen.width},
              .memory = std::as_writable_bytes(std::span(memory)),
              .block_size = chosen.block_size,
              .layout = chosen.layout,
              .limits = {.sequences = 1}}) {
    const sequence_id id = held.admit({}).value().id;
    for (const int count : {3, tokens - 4, 1}) {
      chosen.expect(held.reserve(id, size_of(count)), "no room");
      batch = held.prepare();
      const auto first = values.subspan(held.length(id) * size_of(2 * chosen.width));
      write(cpu, held.view().layer(0), batch, first, first.subspan(1));
      if (count != 1) held.commit(id, std::vector<token_id>(size_of(count)));
    }
  }
};

/// Tokens of every magnitude, with ties, zeros and numbers that are not finite among them.
template <class Storage>
void check_bytes(const trial& chosen) {
  const std::size_t row = size_of(2 * chosen.width);
  std::vector<float> values = test::noise(row * (tokens + 1), 1);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto token = static_cast<int>(i / row);
    values[i] =
        std::ldexp(token % 2 == 0 ? values[i] : std::round(values[i] * 64), token < 64 ? -4 : token % 50 * 3 - 130);
    if (token == 7 || (token < 64 && i % row == 3)) values[i] = i % 3 == 0 ? -0.0F : 0.0F;
  }
  values[20 * row + 2] = -125'000;
  values[21 * row + 2] = 3.4e38F;
  values[140 * row + 5] = INFINITY;
  values[143 * row + 9] = NAN;
  const filled<Storage> found(chosen, chosen.set, values);
  const filled<Storage> expected(chosen, instruction_set::portable, values);
  chosen.expect(std::memcmp(found.memory.data(), expected.memory.data(), found.memory.size() * sizeof(float)) == 0,
                "write stores other bytes than its scalar form");
}

template <class Storage>
void check_nan(const trial& chosen) {
  const std::size_t width = size_of(chosen.width);
  filled<Storage> subject(chosen, chosen.set, test::noise(2 * width * (tokens + 1), 2));
  std::vector<float> queries(width * size_of(2 * chosen.group), 1);
  queries[3] = NAN;
  std::vector<float> output(queries.size());
  for (const float cap : {0.0F, 30.0F}) {
    attend(subject.cpu, subject.held.view().layer(0), subject.batch, queries, output, {.soft_cap = cap});
    chosen.expect(std::isnan(output[0]) && !std::isnan(output[width]), "a NaN query must make only its own head NaN");
  }
}

struct exact_attention {
  std::vector<double> output;
  std::vector<double> mass;

  /// Keys and values are [token][KV head][channel].
  exact_attention(const trial& chosen, std::span<const float> queries, std::span<const float> keys,
                  std::span<const float> values, int block_size)
      : mass(size_of((tokens + block_size - 1) / block_size)) {
    const std::size_t width = size_of(chosen.width);
    for (int head = 0; head < 2 * chosen.group; ++head) {
      test::reference_softmax softmax;
      for (int token = 0; token < tokens; ++token) {
        if (chosen.hides(token)) continue;
        const std::size_t first = size_of(2 * token + head / chosen.group) * width;
        softmax.add({&queries[size_of(head) * width], width}, {&keys[first], width}, {&values[first], width});
      }
      const double log_sum_exp = softmax.finish(output);
      for (int token = 0, seen = 0; token < tokens; ++token) {
        if (chosen.hides(token)) continue;
        mass[size_of(token / block_size)] += softmax.share(size_of(seen++), log_sum_exp) / (2 * chosen.group);
      }
    }
  }
};

/// The most relative error that a format adds to noise.
template <class Storage>
constexpr double format_error = 0.012;
template <>
constexpr double format_error<kv<int4>> = 0.13;
template <>
constexpr double format_error<kv<fp8_e4m3, fp8_e5m2>> = 0.06;

template <>
constexpr double format_error<kv<q8_0, q4_0>> = 0.1;
template <>
constexpr double format_error<kv<q4_0, q8_0>> = 0.1;

template <class Storage>
void check_attention(const trial& chosen) {
  const std::size_t width = size_of(chosen.width);
  const std::vector<float> written = test::noise(2 * width * (tokens + 1), 2);
  filled<Storage> subject(chosen, chosen.set, written);
  const auto layer = subject.held.view().layer(0);
  std::vector<float> keys(2 * width * tokens);
  std::vector<float> values(keys.size());
  gather(subject.cpu, layer, 0, {0, tokens}, keys, values);
  const std::vector<double> exact(written.begin(), written.end());
  chosen.expect(test::error_of(keys, std::span(exact).first(keys.size())) < format_error<Storage> &&
                    test::error_of(values, std::span(exact).subspan(1, keys.size())) < format_error<Storage>,
                "what is stored is not what was written");

  batch_row row = subject.batch.rows[0];
  row.mass = {.tokens = 1, .entries = layer.table.size(0)};
  std::vector<float> mass(size_of(row.mass.entries));
  const std::vector<float> queries =
      test::as_stored(test::noise(width * size_of(layer.query_heads), 3), test::number::bf16);
  const std::vector<bfloat16> narrow_queries(queries.begin(), queries.end());
  std::vector<float> output(queries.size());
  std::vector<float> mask(tokens);
  for (int token = 0; token < tokens; ++token) mask[size_of(token)] = chosen.hides(token) ? -3e38F : 0;
  attend(subject.cpu, layer, {.rows = {&row, 1}, .block_mass = mass}, narrow_queries, output,
         {.mask = chosen.hides(3) ? attention_mask{mask, tokens} : attention_mask{}});

  const exact_attention expected(chosen, queries, keys, values, layer.block_size);
  double tolerance = 1e-5;
  if ((detail::staged_storage<Storage> || grouped_format<typename Storage::first_format>) &&
      chosen.set != instruction_set::portable) {
    const exact_attention unquantized(chosen, queries, written, std::span(written).subspan(1), layer.block_size);
    const std::vector<float> quantized(expected.output.begin(), expected.output.end());
    tolerance = test::error_of(quantized, unquantized.output) / 4;
  }
  if (std::is_same_v<Storage, kv<bf16>> && detail::cpu::has_bf16_extension(chosen.set)) tolerance = 1e-2;
  chosen.expect(test::error_of(output, expected.output) < tolerance, "attention differs from the reference");
  chosen.expect(test::error_of(mass, expected.mass) < tolerance, "attention mass differs from the reference");
}

/// A quarter of 32 runs is the first, the last four and the best three. Those each hide a key like one of the queries.
void check_selection(const trial& chosen) {
  constexpr int length = 512;
  const std::vector<std::int32_t> runs{0, 3, 13, 22, 28, 29, 30, 31, 0, 1, 16, 27, 28, 29, 30, 31};  // [KV head][8]
  const std::size_t width = size_of(chosen.width);
  const std::vector<float> queries = test::noise(width * size_of(2 * chosen.group), 3);
  std::vector<float> keys = test::noise(2 * width * length, 4);
  for (int fact = 0; fact < 6; ++fact) {
    const int head = fact / 3;
    const std::size_t key = size_of(2 * (16 * runs[size_of(8 * head + 1 + fact % 3)] + fact) + head);
    const std::size_t query = size_of((head + 1) * chosen.group - 1 - fact % 3);
    for (std::size_t i = 0; i < width; ++i) keys[key * width + i] = 4 * queries[query * width + i];
  }
  cpu_context cpu(1, chosen.set);
  cache<kv<f16>> held(
      {.model = {.layers = 1, .query_heads = 2 * chosen.group, .kv_heads = 2, .head_size = chosen.width},
       .pool_bytes = 1 << 20,
       .block_size = chosen.block_size,
       .limits = {.sequences = 1},
       .reading = {.share = 0.25F, .min_tokens = 1}});
  chosen.expect(held.reserve(held.admit({}).value().id, length), "no room");
  const auto layer = held.view().layer(0);
  write(cpu, layer, held.prepare(), keys, keys);

  const batch_row row{.tokens = 1, .length = length, .selective_from = 0};
  std::vector<float> selected(queries.size());
  std::vector<float> listed(queries.size());
  attend(cpu, layer, {.rows = {&row, 1}}, queries, selected, {.soft_cap = 1});  // so that every key counts
  attend(cpu, layer, {.rows = {&row, 1}}, queries, listed, {.soft_cap = 1, .chosen = {runs, 8, 2, 16}});
  chosen.expect(selected == listed, "selective reading reads the wrong runs");
}

template <class... Storage>
void check(instruction_set set) {
  using enum block_layout;
  check_selection({set, native, 3, 128, 16});
  check_selection({set, native, 6, 44, 64});
  for (const trial& chosen :
       {trial{set, native, 1, 128, 0}, trial{set, native, 2, 64, 0}, trial{set, token_major, 3, 96, 0},
        trial{set, native, 4, 32, 16}, trial{set, head_major, 4, 80, 4}, trial{set, native, 13, 64, 0},
        trial{set, transposed_keys, 11, 21, 8}, trial{set, native, 7, 96, 0},
        trial{set, transposed_keys, 16, 128, 0}}) {
#ifndef __FAST_MATH__  // which may round a tie either way, and knows no NaN
    (check_bytes<Storage>(chosen), ...);
    (check_nan<Storage>(chosen), ...);
#endif
    (check_attention<Storage>(chosen), ...);
  }
}

}  // namespace

int main() {
  using enum instruction_set;
  for (const instruction_set set : {portable, avx2, avx512, neon}) {
    if (!is_supported(set)) continue;
#ifdef FEW_FORMATS
    check<kv<f16>, kv<int4>>(set);
#else
    check<kv<f16>, kv<bf16>, kv<int8>, kv<int4>, kv<fp8_e4m3, fp8_e5m2>, kv<q8_0, q4_0>, kv<q4_0, q8_0>>(set);
#endif
    std::cout << name_of(set) << (detail::cpu::has_integer_extension(set) ? "+dot" : "")
              << (detail::cpu::has_bf16_extension(set) ? "+bf16" : "") << '\n';
  }
}
