// What only the CUDA kernels tell apart: their widths, the rows that each takes, and how pieces are merged.

#include <algorithm>
#include <array>
#include <cmath>

#include "cuda/engine.cuh"
#include "support/mask_rules.hpp"
#include "support/session.hpp"

namespace test::tensor_cores_cases {
namespace {

/// Changes the emulator's devices while it lives. On a GPU it does nothing.
class emulated_devices {
 public:
  explicit emulated_devices(const emulator::device_settings& settings) : other_(settings) { swap(); }
  ~emulated_devices() { swap(); }
  emulated_devices(const emulated_devices&) = delete;
  emulated_devices& operator=(const emulated_devices&) = delete;

 private:
  void swap() noexcept {
    if (emulator::is_present()) std::swap(emulator::settings(), other_);
  }

  emulator::device_settings other_;
};

/// Checks a prompt's chunk and a decode step against the reference. The kernel for floats would give the same bits
/// for f16 queries as for those queries in float, so other bits show that tensor cores ran.
void check_on_tensor_cores(const cache_spec& spec, const attend_request& options = {}) {
  const auto outputs = [&](bool as_floats) {
    variant way = variants().at(1);
    way.passes_floats = as_floats;
    session run(spec, way);
    run.options = options;
    const auto id = run.admit(run_of(125)).id;
    run.fill();
    run.append(id, run_of(spec.storage.is_latent ? 4 : 36));
    const std::vector<float> chunk = run.step();
    run.append(id, {1});
    return std::pair(chunk, run.step());
  };
  const auto [chunk, token] = outputs(false);
  const auto [float_chunk, float_token] = outputs(true);
  CHECK(error_of(chunk, converted<double>(float_chunk)) > 1e-5);
  CHECK(error_of(token, converted<double>(float_token)) > 1e-5);
}

TEST_CASE("tensor cores take heads of 80, 96 and 192, wider keys than values, and unscaled fp8") {
  const auto [head_size, value_size] = GENERATE(table<int, int>({{80, 0}, {96, 0}, {192, 0}, {192, 128}, {128, 64}}));
  const storage_kind storage = GENERATE(all_storage[1], all_storage[3], all_storage[5], unscaled_storage);
  CAPTURE(head_size, value_size);
  check_on_tensor_cores(
      {.model = {.layers = 1, .query_heads = 4, .kv_heads = 2, .head_size = head_size, .value_size = value_size},
       .storage = storage,
       .blocks = 16});
}

TEST_CASE("tensor cores take latent attention") {
  const auto [storage, heads] = GENERATE(table<storage_kind, int>(
      {{f16_latent_storage, 16}, {f16_latent_storage, 128}, {fp8_latent_storage, 8}, {latent_storage, 20}}));
  CAPTURE(heads);
  check_on_tensor_cores(
      {.model = {.layers = 1, .query_heads = heads, .kv_heads = 1, .head_size = 576, .value_size = 512},
       .storage = storage,
       .blocks = 16});
}

TEST_CASE_METHOD(cuda_device, "latent attention reads each byte once for up to 64 heads") {
  skip_on_a_gpu();
  constexpr std::size_t length = 2048;
  const int heads = GENERATE(16, 64);
  kvcache::cache<kvcache::latent<kvcache::f16>, kvcache::lru, kvcache::cuda_backend> cache(
      {.model = {.layers = 1, .query_heads = heads, .kv_heads = 1, .head_size = 576, .value_size = 512},
       .pool_bytes = 4 << 20});
  const emulated_devices small({.multiprocessors = 1});
  kvcache::cuda_context gpu(stream());
  const auto inputs = upload(converted<kvcache::half>(noise(length * 512, 1)));
  const auto id = cache.admit(run_of(length)).value().id;
  kvcache::write(gpu, cache.view().layer(0), prepare(cache), inputs, inputs);
  const auto rows = upload(std::vector<kvcache::batch_row>{{id.index, 0, 1, length}});
  gpu.synchronize();
  const std::int64_t before = emulator::executed().bytes_read;
  kvcache::attend(gpu, cache.view().layer(0), {.rows = rows}, inputs, allocate<float>(std::size_t{64} * 512));
  gpu.synchronize();
  const double ratio = static_cast<double>(emulator::executed().bytes_read - before) / (length * 576 * 2);
  CHECK((1 <= ratio && ratio < 1.1));
}

TEST_CASE("a GPU with 99 KiB of shared memory keeps its tensor cores") {
  skip_on_a_gpu();
  const emulated_devices small({.shared_bytes_per_block = 99 << 10});
  const auto [storage, head_size, value_size] = GENERATE(table<storage_kind, int, int>({{f16_latent_storage, 576, 512},
                                                                                        {fp8_latent_storage, 576, 512},
                                                                                        {all_storage[1], 256, 256},
                                                                                        {all_storage[3], 128, 128}}));
  check_on_tensor_cores(
      {.model = {.layers = 1, .query_heads = 2, .kv_heads = 1, .head_size = head_size, .value_size = value_size},
       .storage = storage,
       .blocks = 16});
}

TEST_CASE("prefill equals the reference with the longer steps that an H100 has room for") {
  const emulated_devices large({.shared_bytes_per_block = 227 << 10});
  check_on_tensor_cores({.model = {.layers = 1, .query_heads = 4, .kv_heads = 1, .head_size = 128},
                         .storage = GENERATE(all_storage[1], all_storage[6], unscaled_storage)});
}

TEST_CASE("tensor cores take a mask and ALiBi, where there is room for longer steps too") {
  const emulated_devices large({.shared_bytes_per_block = 227 << 10});
  const auto [storage, head_size, value_size] =
      GENERATE(table<storage_kind, int, int>({{all_storage[1], 128, 128},
                                              {all_storage[5], 128, 128},
                                              {all_storage[3], 192, 128},
                                              {f16_latent_storage, 576, 512}}));
  check_on_tensor_cores(
      {.model = {.layers = 1, .query_heads = 4, .kv_heads = 1, .head_size = head_size, .value_size = value_size},
       .storage = storage},
      {.mask = {.rule = speckled, .type = number::f16}, .alibi_slopes = alibi_slopes});
}

/// One row of 128-wide heads, whose cells descend.
attend_result attend_to_descending_cells(storage_kind storage, int length, int count, bool as_floats,
                                         attend_request request = {}) {
  cells_spec spec{.storage = storage,
                  .kv_heads = 1,
                  .head_size = 128,
                  .cells = length,
                  .table = {run_of(length)},
                  .rows = {{.tokens = count, .length = length}}};
  std::ranges::reverse(spec.table.front());
  variant way = variants().at(1);
  way.passes_floats = as_floats;
  const std::vector<float> values = as_stored(noise(static_cast<std::size_t>(length) * 128, 1), number::f16);
  request.queries = as_stored(noise(static_cast<std::size_t>(count) * 4 * 128, 2), number::f16);
  request.mask.fill(spec.rows);
  return write_and_attend(spec, way, {values, values}, request);
}

TEST_CASE("tensor cores take a table of cells") {
  const emulated_devices large({.shared_bytes_per_block = 227 << 10});
  const storage_kind storage = cell_storage[GENERATE(0U, 5U)];
  const int count = GENERATE(1, 20);
  const double difference = error_of(attend_to_descending_cells(storage, 150, count, false).output,
                                     converted<double>(attend_to_descending_cells(storage, 150, count, true).output));
  CHECK((1e-5 < difference && difference < 1e-3));
}

TEST_CASE("tensor cores take chosen tokens and runs, with latent attention too") {
  const auto [storage, heads, head_size, value_size] =
      GENERATE(table<storage_kind, int, int, int>({{f16_latent_storage, 128, 576, 512},
                                                   {fp8_latent_storage, 8, 576, 512},
                                                   {latent_storage, 20, 576, 512},
                                                   {all_storage[1], 3, 192, 128},
                                                   {all_storage[5], 3, 128, 128},
                                                   {all_storage[6], 3, 80, 80}}));
  const int run_tokens = GENERATE(1, 16);
  CAPTURE(heads, head_size, run_tokens);
  check_on_tensor_cores(
      {.model = {.layers = 1, .query_heads = heads, .kv_heads = 1, .head_size = head_size, .value_size = value_size},
       .storage = storage,
       .blocks = 16},
      {.chosen = shuffled_lists(80 / run_tokens, 128 / run_tokens, 1, run_tokens)});
}

TEST_CASE("chosen keys in a table of cells equal a mask that hides the rest") {
  const storage_kind storage = cell_storage[GENERATE(0U, 5U)];
  const bool as_floats = GENERATE(false, true);
  const int run_tokens = GENERATE(1, 16);
  attend_request listed{.chosen = shuffled_lists(160 / run_tokens, 256 / run_tokens, 1, run_tokens)};
  listed.chosen.fill({{.tokens = 2, .length = 150}}, 4);
  const auto rule = [&](mask_place at) { return listed.chosen.allows(at.position - 148, 0, at.key) ? 0 : -INFINITY; };
  const attend_result masked = attend_to_descending_cells(storage, 150, 2, true, {.mask = {.rule = rule}});
  CHECK(error_of(attend_to_descending_cells(storage, 150, 2, as_floats, listed).output,
                 converted<double>(masked.output)) < 1e-3);
}

TEST_CASE("one query's long list is cut into pieces for many thread blocks") {
  const storage_kind storage = all_storage[GENERATE(1U, 5U)];
  const int run_tokens = GENERATE(1, 16);
  const auto output = [&](int multiprocessors) {
    const emulated_devices devices({.multiprocessors = multiprocessors});
    session run(
        {.model = {.layers = 1, .query_heads = 4, .kv_heads = 1, .head_size = 64}, .storage = storage, .blocks = 130},
        variants().at(1));
    run.options.chosen = shuffled_lists(1600 / run_tokens, 2048 / run_tokens, 1, run_tokens);
    const auto id = run.admit(run_of(2000)).id;
    run.fill();
    run.append(id, {1});
    return run.step();
  };
  // Both equal the reference. Their last bits differ only if the list was cut in other places.
  const bool differs = output(20) != output(1);
  CHECK((differs || !emulator::is_present()));
}

TEST_CASE("no kernel reads the keys and values that a mask hides from a whole tile") {
  skip_on_a_gpu();
  constexpr int length = 1024;
  const int count = GENERATE(1, 16);
  const bool as_floats = GENERATE(false, true);
  const auto bytes_read = [&](int hidden) {
    const std::int64_t before = emulator::executed().bytes_read;
    const auto rule = [hidden](mask_place at) { return at.key < hidden ? -INFINITY : 0; };
    attend_to_descending_cells({}, length, count, as_floats, {.mask = {.rule = rule, .type = number::f16}});
    return emulator::executed().bytes_read - before;
  };
  CHECK(bytes_read(0) - bytes_read(length / 2) >= length / 2 * 2 * 128 * 2);
}

TEST_CASE("groups of any size, and a few tokens a row, equal the reference") {
  const int group = GENERATE(1, 7, 8, 11, 16, 24);
  CAPTURE(group);
  session run({.model = {.layers = 1, .query_heads = 2 * group, .kv_heads = 2, .head_size = 128},
               .storage = GENERATE(all_storage[2], all_storage[5]),
               .block_size = 32},
              variants().back());
  const std::vector ids{run.admit(run_of(190)).id, run.admit(run_of(61, 1000)).id, run.admit(run_of(1, 2000)).id};
  run.fill();
  for (const auto& counts : {std::array{1, 1, 1}, {3, 5, 1}, {2, 1, 9}}) {
    for (std::size_t row = 0; row < ids.size(); ++row) run.append(ids[row], run_of(counts[row]));
    run.step();
  }
}

TEST_CASE("a tile in many pieces is merged as a tree, to the same bits every time") {
  const emulated_devices large({.multiprocessors = 40});
  const int tokens = GENERATE(1, 32);
  const auto output = [&] {
    session run({.model = {.layers = 1, .query_heads = 4, .kv_heads = 1, .head_size = 128}, .blocks = 500},
                variants().at(1));
    const auto id = run.admit(run_of(7000)).id;
    run.fill();
    run.append(id, run_of(tokens));
    return run.step();
  };
  const std::vector<float> first = output();
  CHECK(output() == first);
}

TEST_CASE_METHOD(cuda_device, "more rows than a thread block has threads are all attended, among padding") {
  constexpr std::size_t sequences = 300;
  cuda_cache<kvcache::f16> cache({.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 64},
                                  .pool_bytes = 2 << 20,
                                  .limits = {.sequences = 1000, .tokens = 16}});
  for (std::size_t i = 0; i < sequences; ++i) REQUIRE(cache.admit(run_of(1)));
  prepare(cache);
  const kvcache::batch_view batch = cache.padded_batch(1000, sequences);
  const std::vector<float> values = as_stored(noise(sequences * 64, 1), number::f16);
  const kvcache::input_tensor inputs = input(*this, values, GENERATE(number::f32, number::f16));
  const auto output = poisoned(*this, sequences * 64);
  kvcache::write(context, cache.view().layer(0), batch, inputs, inputs);
  kvcache::attend(context, cache.view().layer(0), batch, inputs, output);
  CHECK(error_of(download(output), converted<double>(values)) < 1e-5);
}

TEST_CASE_METHOD(cuda_device, "every code of unscaled fp8 reaches the output, NaN too") {
  cuda_cache<kvcache::unscaled<kvcache::fp8_e4m3>> cache(
      {.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 256}, .pool_bytes = 1 << 16});
  std::vector<float> values;
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15;
    const auto size = static_cast<float>(std::ldexp((code & 7) + (exponent == 0 ? 0 : 8), std::max(exponent, 1) - 10));
    values.push_back(code % 128 == 127 ? NAN : std::copysign(size, static_cast<float>(127 - code)));
  }
  REQUIRE(cache.admit(run_of(1)));
  const kvcache::batch_view batch = prepare(cache);
  const auto zeros = upload(std::vector(256, kvcache::half(0.0F)));
  const auto output = upload(std::vector<float>(256));
  kvcache::write(context, cache.view().layer(0), batch, zeros, upload(values));
  kvcache::attend(context, cache.view().layer(0), batch, zeros, output);
  CHECK(std::ranges::equal(download(output), values,
                           [](float a, float b) { return std::isnan(b) ? std::isnan(a) : a == b; }));
}

TEST_CASE("a negative scale, and one that makes the logits huge, equal the reference") {
  session run({.model = {.layers = 1, .query_heads = 4, .kv_heads = 2, .head_size = 64}}, variants().back());
  run.options.scale = GENERATE(-0.2F, 1e9F);
  const auto id = run.admit(run_of(40)).id;
  run.step();
  run.append(id, {1});
  run.step();
}

TEMPLATE_TEST_CASE("a decode step is two launches a layer", "", kvcache::f16, kvcache::int4) {
  skip_on_a_gpu();
  small_engine::engine run;
  cuda_cache<TestType> cache({.model = small_engine::model, .pool_bytes = 1 << 20});
  REQUIRE((cache.admit(run_of(1)) && cache.admit(run_of(1, 5))));
  const kvcache::batch_view batch = run.prepare(cache);
  run.context.synchronize();
  const std::int64_t before = emulator::executed().launches;
  kvcache::write(run.context, cache.view().layer(0), batch, run.inputs, run.inputs);
  kvcache::attend(run.context, cache.view().layer(0), batch, run.inputs, run.outputs);
  run.context.synchronize();
  CHECK(emulator::executed().launches - before == 2);
}

}  // namespace
}  // namespace test::tensor_cores_cases
