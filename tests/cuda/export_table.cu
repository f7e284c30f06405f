#include <kvcache/interop/export_table.cuh>

#include "cuda/cuda_device.cuh"

namespace test::export_cases {
namespace {

using numbers = std::vector<std::int32_t>;

/// Each token's key is its position plus 100 times its sequence. Blocks hold 4 tokens, and the cache
/// borrows all pages but the first two.
struct exporting : cuda_device {
  static constexpr std::size_t page_floats = 8;
  std::span<float> pages = upload(std::vector<float>(32 * page_floats));
  cuda_cache<kvcache::f32> cache{
      {.model = {.layers = 2, .query_heads = 1, .kv_heads = 1, .head_size = 1, .windows = {0, 3}},
       .memory = std::as_writable_bytes(pages.subspan(2 * page_floats)),
       .block_size = 4,
       .limits = {.rewind = 0}}};

  /// Leaves a batch of a decode step at length 14, and prompts of 8 and 1.
  exporting() {
    const auto id = cache.admit(run_of(13)).value().id;
    step();
    cache.commit(id, run_of(13));
    REQUIRE((cache.reserve(id, 1) && cache.admit(run_of(8, 50)) && cache.admit(run_of(1, 70))));
    step();
  }

  void step() {
    const kvcache::batch_view batch = prepare(cache);
    std::vector<float> keys;
    for (const kvcache::batch_row& row : cache.plan().rows) {
      for (int token = 0; token < row.tokens; ++token)
        keys.push_back(static_cast<float>(100 * row.table_row + row.cache_position(token)));
    }
    for (const int layer : {0, 1})
      kvcache::write(context, cache.view().layer(layer), batch, upload(keys), upload(keys));
  }

  std::span<std::int32_t> room(std::size_t count) { return upload(numbers(count, -7)); }

  /// The key that another library would find at the start of each page.
  numbers first_keys(const numbers& table, std::size_t first_page) {
    const std::vector<float> memory = download(pages);
    numbers keys;
    for (const std::int32_t page : table)
      keys.push_back(static_cast<std::int32_t>(memory.at((first_page + static_cast<std::size_t>(page)) * page_floats)));
    return keys;
  }
};

TEST_CASE_METHOD(exporting, "FlashInfer's table leads to the right pages") {
  const kvcache::flashinfer_table table{room(4), room(7), room(3), room(4), room(3)};
  kvcache::export_table(context, cache, 0, table);
  CHECK(download(table.indptr) == numbers{0, 4, 6, 7});
  CHECK(first_keys(download(table.indices), 2) == numbers{0, 4, 8, 12, 100, 104, 200});
  CHECK(download(table.last_page_len) == numbers{2, 4, 1});
  CHECK(download(table.qo_indptr) == numbers{0, 1, 9, 10});
  CHECK(download(table.kv_len_arr) == numbers{14, 8, 1});

  kvcache::export_table(context, cache, 1, table);
  CHECK(download(table.indptr) == numbers{0, 2, 4, 5});
  CHECK(first_keys(download(table.indices.first(5)), 2) == numbers{8, 12, 100, 104, 200});
}

TEST_CASE_METHOD(exporting, "FlashAttention's table leads to the right pages") {
  const kvcache::flash_attention_table table{
      .block_table = room(6), .row_size = 2, .cache_seqlens = room(3), .cu_seqlens_q = room(4), .version = 3};
  kvcache::export_table(context, cache, 1, table);
  CHECK(first_keys(download(table.block_table.first(5)), 2) == numbers{8, 12, 100, 104, 200});
  CHECK(download(table.block_table).back() == 0);
  CHECK(download(table.cache_seqlens) == numbers{6, 8, 1});
  CHECK(download(table.cu_seqlens_q) == numbers{0, 1, 9, 10});
}

TEST_CASE_METHOD(exporting, "vLLM's table counts from the engine's first page, and never uses it") {
  const kvcache::vllm_table table{.pages = std::as_bytes(pages),
                                  .block_table = room(12),
                                  .row_size = 4,
                                  .seq_lens = room(3),
                                  .slot_mapping = allocate<std::int64_t>(12)};
  kvcache::export_table(context, cache, 0, table);
  const numbers blocks = download(table.block_table);
  CHECK(first_keys(blocks, 0) == numbers{0, 4, 8, 12, 100, 104, 0, 0, 200, 0, 0, 0});
  CHECK(std::count(blocks.begin(), blocks.end(), 0) == 5);
  CHECK(download(table.seq_lens) == numbers{14, 8, 1});
  const std::vector<std::int64_t> slots = download(table.slot_mapping);
  CHECK(slots[0] == blocks[3] * 4 + 1);
  CHECK(slots[9] == std::int64_t{blocks[8]} * 4);
  CHECK((slots[10] == -1 && slots[11] == -1));
}

TEST_CASE_METHOD(exporting, "an exported table describes the latest plan, and its other rows are empty") {
  const kvcache::flashinfer_table ragged{room(5), room(8), room(4), room(5), room(4)};
  const kvcache::vllm_table dense{std::as_bytes(pages), room(16), 4, room(4), allocate<std::int64_t>(12), room(5)};
  const auto export_both = [&] {
    kvcache::export_table(context, cache, 0, ragged);
    kvcache::export_table(context, cache, 0, dense);
  };
  const captured graph(stream(), export_both);
  const bool replays = GENERATE(false, true);
  const auto run = [&] { replays ? graph.replay() : export_both(); };
  run();
  CHECK(download(ragged.indptr) == numbers{0, 4, 6, 7, 7});

  const std::vector ids = cache.plan().sequences;
  cache.release(ids[0]);
  cache.release(ids[2]);
  cache.commit(ids[1], run_of(8, 50));
  REQUIRE(cache.reserve(ids[1], 2));
  step();
  run();
  CHECK(download(ragged.indptr) == numbers{0, 3, 3, 3, 3});
  CHECK(first_keys(download(ragged.indices.first(3)), 2) == numbers{100, 104, 108});
  CHECK(download(ragged.last_page_len) == numbers{2, 0, 0, 0});
  CHECK(download(ragged.qo_indptr) == numbers{0, 2, 2, 2, 2});
  CHECK(download(ragged.kv_len_arr) == numbers{10, 0, 0, 0});
  CHECK(first_keys(download(dense.block_table.first(3)), 0) == numbers{100, 104, 108});
  CHECK(download(dense.block_table.subspan(3)) == numbers(13, 0));
  CHECK(download(dense.seq_lens) == numbers{10, 0, 0, 0});
  CHECK(download(dense.query_start_loc) == numbers{0, 2, 2, 2, 2});
  CHECK(download(dense.slot_mapping.subspan(2)) == std::vector<std::int64_t>(10, -1));
}

TEST_CASE_METHOD(exporting, "a replayed export that has no room for the plan leaves every row empty, and says so") {
  const auto [rows, blocks] = GENERATE(table<std::size_t, std::size_t>({{2, 7}, {3, 6}}));
  const kvcache::flashinfer_table small{room(rows + 1), room(blocks), room(rows)};
  captured(stream(), [&] { kvcache::export_table(context, cache, 0, small); }).replay();
  CHECK_THROWS_WITH(context.synchronize(), ContainsSubstring("had no room for the batch"));
  CHECK(download(small.indptr) == numbers(rows + 1, 0));
  CHECK(download(small.last_page_len) == numbers(rows, 0));
}

TEMPLATE_TEST_CASE("with joined rows, the pool is vLLM's tensor [block][head][token][both planes]", "",
                   kvcache::kv<kvcache::f32>, kvcache::latent<kvcache::f32>) {
  constexpr std::size_t heads = 2;
  constexpr std::size_t first_width = 3;
  constexpr std::size_t second_width = TestType::is_latent ? 1 : 3;
  constexpr std::size_t row = first_width + second_width;
  constexpr std::size_t page = heads * 4 * row;
  cuda_device device;
  const std::span<float> pages = device.upload(std::vector<float>(4 * page));
  kvcache::cache<TestType, kvcache::lru, kvcache::cuda_backend> cache(
      {.model =
           {.layers = 1, .query_heads = 2, .kv_heads = 2, .head_size = TestType::is_latent ? 4 : 3, .value_size = 3},
       .memory = std::as_writable_bytes(pages.subspan(page)),
       .block_size = 4,
       .layout = kvcache::block_layout::joined_rows});
  REQUIRE(cache.admit(run_of(7)));
  const std::vector<float> first = noise(7 * heads * first_width, 1);
  const std::vector<float> second = noise(7 * heads * second_width, 2);
  kvcache::write(device.context, cache.view().layer(0), device.prepare(cache), device.upload(first),
                 device.upload(second));
  const kvcache::vllm_table table{std::as_bytes(pages), device.allocate<std::int32_t>(2), 2,
                                  device.allocate<std::int32_t>(1)};
  kvcache::export_table(device.context, cache, 0, table);

  const numbers blocks = device.download(table.block_table);
  const std::vector<float> tensor = device.download(pages);
  std::vector<float> found[2];
  for (std::size_t i = 0; i < 7 * heads * row; ++i) {
    const std::size_t token = i / row / heads;
    const auto block = static_cast<std::size_t>(blocks.at(token / 4));
    found[i % row < first_width ? 0 : 1].push_back(
        tensor.at(((block * heads + i / row % heads) * 4 + token % 4) * row + i % row));
  }
  CHECK(found[0] == first);
  CHECK(found[1] == second);
}

TEST_CASE_METHOD(exporting, "a layer without keys has no table, and does not move the others' pages") {
  const auto lent = upload(std::vector<float>(1024));
  kvcache::cache_config config{.model = {.layer_specs = {{.recurrent = {1, 16}}, {1, 1, 4}, {.index = {.width = 4}}}},
                               .block_size = 4};
  config.memory = std::as_writable_bytes(lent).subspan(3 * cuda_cache<kvcache::f32>::block_bytes(config));
  cuda_cache<kvcache::f32> hybrid(config);
  const auto id = hybrid.admit(run_of(3)).value().id;
  prepare(hybrid);
  const kvcache::vllm_table table{std::as_bytes(lent), room(1), 1, room(1)};
  for (const int layer : {0, 2}) {
    CHECK_THROWS_WITH(kvcache::export_table(context, hybrid, layer, table),
                      ContainsSubstring("only an index plane or states"));
  }
  kvcache::export_table(context, hybrid, 1, table);
  const kvcache::block_id block = hybrid.table(hybrid.view().layer(1).group).entry(id.index, 0).block;
  CHECK(download(table.block_table) == numbers{3 + index_of(block)});
}

TEST_CASE_METHOD(exporting, "another device's context cannot export a cache's table") {
  const on_second_device elsewhere;
  cuda_device other;
  const auto array = other.allocate<std::int32_t>(8);
  CHECK_THROWS_WITH(kvcache::export_table(other.context, cache, 0, kvcache::flashinfer_table{array, array, array}),
                    "the cache is on device 0, but device 1 is current");
}

TEST_CASE_METHOD(exporting, "what a form cannot express is refused, and nothing is written") {
  const auto all = room(16);
  const kvcache::flashinfer_table ragged{all, all, all};
  CHECK_THROWS_WITH(kvcache::export_table(context, cache, 0, kvcache::flashinfer_table{all, all.first(6), all}),
                    "indices has 6 elements, but the batch needs 7");
  CHECK_THROWS_WITH(kvcache::export_table(context, cache, 0, kvcache::flash_attention_table{all, 4, all}),
                    ContainsSubstring("blocks of 4 tokens: version 2 needs a multiple of 256"));
  CHECK_THROWS_WITH(kvcache::export_table(context, cache, 0, kvcache::vllm_table{std::as_bytes(pages), all, 3, all}),
                    ContainsSubstring("row_size (3) is less than the 4 blocks"));
  CHECK_THROWS_WITH(
      kvcache::export_table(context, cache, 0,
                            kvcache::vllm_table{std::as_bytes(pages.subspan(2 * page_floats)), all, 4, all}),
      ContainsSubstring("reserves page 0"));

  kvcache::cache_config config{.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 8},
                               .pool_bytes = 1 << 14};
  CHECK_THROWS_WITH(kvcache::export_table(context, cuda_cache<kvcache::int8>(config), 0, ragged),
                    "FlashInfer's table cannot express a format with scales: only f32, f16, bf16 and unscaled fp8");
  cuda_cache<kvcache::f32, kvcache::sink_window<>> streaming(config, kvcache::sink_window<>({.sinks = 2, .window = 4}));
  REQUIRE(streaming.admit(run_of(7)));
  prepare(streaming);
  CHECK_THROWS_WITH(kvcache::export_table(context, streaming, 0, ragged), ContainsSubstring("the hole"));
  config.layout = kvcache::block_layout::transposed_keys;
  CHECK_THROWS_WITH(kvcache::export_table(context, cuda_cache<kvcache::f32>(config), 0, ragged),
                    ContainsSubstring("transposed keys"));
  CHECK(download(all) == numbers(16, -7));
}

}  // namespace
}  // namespace test::export_cases
