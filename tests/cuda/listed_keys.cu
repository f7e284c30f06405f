// What the CUDA kernels read for lists of keys, whether those are chosen or selected.

#include "cuda/engine.cuh"

namespace test::listed_keys_cases {
namespace {

/// One token decodes after `length` − 1 others, with one KV head.
struct decoding : cuda_device {
  cuda_cache<kvcache::f16> cache;
  std::span<kvcache::half> inputs;
  kvcache::input_tensor queries = inputs;
  std::span<float> output;
  kvcache::sequence_id id;
  kvcache::batch_view batch;

  explicit decoding(int length, kvcache::selective_reading reading = {}, int heads = 4, int width = 128)
      : cache({.model = {.layers = 1, .query_heads = heads, .kv_heads = 1, .head_size = width},
               .pool_bytes = 3 << 20,
               .block_size = 16,
               .reading = reading}),
        inputs(upload(converted<kvcache::half>(noise(static_cast<std::size_t>(std::int64_t{length} * width), 1)))),
        output(poisoned(*this, heads * width)),
        id(cache.admit(run_of(length - 1)).value().id) {
    kvcache::write(context, cache.view().layer(0), prepare(cache), inputs, inputs);
    cache.commit(id, run_of(length - 1));
    REQUIRE(cache.reserve(id, 1));
    batch = prepare(cache);
    kvcache::write(context, cache.view().layer(0), batch, inputs, inputs);
  }

  void attend(const kvcache::attend_options& options = {}) {
    kvcache::attend(context, cache.view().layer(0), batch, queries, output, options);
  }

  emulator::work work_of(const kvcache::attend_options& options = {}) {
    context.synchronize();
    const emulator::work before = emulator::executed();
    attend(options);
    context.synchronize();
    const emulator::work after = emulator::executed();
    return {.launches = after.launches - before.launches, .bytes_read = after.bytes_read - before.bytes_read};
  }

  /// `block_reads` after one call, by the blocks' order in the sequence.
  std::vector<float> reads_of(const kvcache::attend_options& options = {}) {
    const auto reads = upload(std::vector<float>(static_cast<std::size_t>(cache.view().layer(0).blocks)));
    batch.block_reads = reads;
    attend(options);
    const std::vector<float> by_block = download(reads);
    std::vector<float> in_order;
    for (int index = 0; index < cache.table().size(id.index); ++index)
      in_order.push_back(by_block.at(static_cast<std::size_t>(index_of(cache.table().entry(id.index, index).block))));
    return in_order;
  }
};

struct token_major_run {
  const float* keys;
  int width;
  KVCACHE_HOST_DEVICE float operator()(int token, int channel) const { return keys[token * width + channel]; }
};

TEST_CASE("the bytes that attend reads follow the list, and not the context") {
  skip_on_a_gpu();
  const int run_tokens = GENERATE(1, 16);
  const auto bytes_read = [&](int length) {
    decoding run(length);
    const int count = 256 / run_tokens;
    std::vector<std::int32_t> indices = run_of(count);
    for (std::int32_t& index : indices) index *= length / 256;
    return run.work_of({.chosen = {run.upload(indices), count, 1, run_tokens}}).bytes_read;
  };
  constexpr std::int64_t listed_bytes = 256 * 2 * 128 * 2;
  const std::int64_t in_short = bytes_read(256);
  CHECK((listed_bytes <= in_short && in_short < 2 * listed_bytes));
  CHECK(bytes_read(4096) == in_short);
}

TEST_CASE("reading a quarter takes less than half of the bytes, summaries and scores included") {
  skip_on_a_gpu();
  CHECK(decoding(4096, {.share = 0.25F}).work_of().bytes_read < decoding(4096).work_of().bytes_read / 2);
}

TEST_CASE("a batch in which every token reads in full launches nothing to select") {
  skip_on_a_gpu();
  CHECK(decoding(100, {.share = 0.25F, .min_tokens = 100}).work_of().launches == 1);
  CHECK(decoding(101, {.share = 0.25F, .min_tokens = 100}).work_of().launches == 4);
}

TEST_CASE("attend counts the keys that its lists name in each block") {
  decoding chosen(70);
  CHECK(chosen.reads_of({.chosen = {chosen.upload(std::vector{5, -1, 1, 9}), 4, 1, 12}}) ==
        std::vector<float>{4, 8, 0, 4, 6});

  const std::vector<float> selected = decoding(1024, {.share = 0.25F}).reads_of();
  CHECK(std::count(selected.begin(), selected.end(), 16.0F) == 16);
  CHECK(std::count(selected.begin(), selected.end(), 0.0F) == 48);
}

TEST_CASE("tensor cores select the runs that the policy's own scores do") {
  const auto [heads, width] = GENERATE(table<int, int>({{4, 128}, {11, 80}}));
  const number type = GENERATE(number::f16, number::bf16);
  const float scale = GENERATE(0.0F, -0.3F);
  decoding run(700, {.share = 0.5F}, heads, width);
  const std::vector<float> queries = as_stored(noise(run.output.size(), 2), type);
  run.queries = input(run, queries, number::f32);
  const std::vector<float> expected = run.reads_of({.scale = scale});
  REQUIRE(std::count(expected.begin(), expected.end(), 0.0F) == 22);
  run.queries = input(run, queries, type);
  CHECK(run.reads_of({.scale = scale}) == expected);
}

TEST_CASE("a warp makes the summaries that one thread does") {
  const int width = GENERATE(24, 80);
  decoding run(64, {.share = 0.5F}, 1, width);
  const std::vector<float> keys = converted<float>(run.download(run.inputs));
  const std::vector<float> query = noise(static_cast<std::size_t>(width), 2);
  const kvcache::summary_view summaries = run.cache.view().layer(0).summaries;
  std::vector<std::byte> expected(static_cast<std::size_t>(summaries.bytes));
  for (int index = 0; index < 3; ++index) {
    kvcache::two_centroids::summarize(token_major_run{keys.data() + index * 16 * width, width}, width, expected.data());
    const auto made = run.download(
        std::span(summaries.at(run.cache.table().entry(run.id.index, index).block, 0, 0), expected.size()));
    CHECK(std::abs(kvcache::two_centroids::score(query.data(), width, made.data()) -
                   kvcache::two_centroids::score(query.data(), width, expected.data())) < 0.05F);
  }
}

TEST_CASE("what CUDA cannot do with lists is refused") {
  decoding run(40, {.share = 0.5F, .min_tokens = 16});
  const auto indices = run.upload(run_of(4));
  CHECK_THROWS_WITH(run.attend({.chosen = {indices, 4, 1, 1 << 30}}), ContainsSubstring("too many runs"));
  const std::vector<std::int32_t> on_host = run_of(4);
  if (emulator::is_present())
    CHECK_THROWS_WITH(run.attend({.chosen = {on_host, 4}}), ContainsSubstring("chosen.indices is in host memory"));
  run.batch.block_mass = run.output;
  CHECK_THROWS_WITH(run.attend({.chosen = {indices, 4}}), ContainsSubstring("block_mass cannot be had"));
  CHECK_THROWS_WITH(run.attend(), ContainsSubstring("block_mass cannot be had"));
}

}  // namespace
}  // namespace test::listed_keys_cases
