#include <cmath>

#include "cuda/cuda_device.cuh"
#include "cuda/own_attention.cuh"
#include "formats/ggml_formats.hpp"
#include "formats/rotated.hpp"

namespace test::kernel_calls_cases {
namespace {

const kvcache::model_shape model{.layers = 1, .query_heads = 2, .kv_heads = 1, .head_size = 64};

/// A batch of three tokens, written and ready to attend.
struct prepared : cuda_device {
  cuda_cache<kvcache::f16> cache{{.model = model, .pool_bytes = 1 << 16}};
  kvcache::sequence_id id = cache.admit(run_of(3)).value().id;
  kvcache::batch_view batch = prepare(cache);
  cuda_cache<kvcache::f16>::view_type::layer_type layer = cache.view().layer(0);
  std::span<float> values = upload(noise(384, 1));
  std::span<float> output = upload(std::vector<float>(384, 7));

  prepared() { kvcache::write(context, layer, batch, values, values); }
};

TEST_CASE_METHOD(prepared, "a bad CUDA call names its cause and writes nothing") {
  CHECK_THROWS_WITH(kvcache::attend(context, layer, batch, values.first(383), output),
                    "queries has 383 elements, too few for 3 tokens of 2 heads of 64");
  CHECK_THROWS_WITH(kvcache::gather(context, layer, 256, {0, 1}, output, output), ContainsSubstring("table_row (256)"));
  if (kvcache::detail::cuda::device_attribute(cudaDevAttrPageableMemoryAccess) == 0) {
    const std::vector<float> on_host(384);
    CHECK_THROWS_WITH(kvcache::attend(context, layer, batch, on_host, output),
                      "queries is in host memory, which the GPU cannot reach");
    CHECK_THROWS_WITH(kvcache::attend(context, layer, batch, values, output, {.mask = {on_host, 3}}),
                      ContainsSubstring("the mask is in host memory"));
    CHECK_THROWS_WITH(
        kvcache::attend(context, layer, batch, values, output, {.alibi_slopes = std::span(on_host).first(2)}),
        ContainsSubstring("alibi_slopes is in host memory"));
  }
  CHECK_THROWS_WITH(
      cuda_cache<kvcache::f16>({.model = {.layers = 512, .query_heads = 64, .kv_heads = 64, .head_size = 512},
                                .pool_bytes = std::size_t{1} << 42U}),
      ContainsSubstring("could not allocate 4398046511104 bytes of device memory"));
  layer.space = kvcache::memory_space::host;
  CHECK_THROWS_WITH(kvcache::attend(context, layer, batch, values, output), ContainsSubstring("view of host memory"));
  CHECK(download(output) == std::vector<float>(384, 7));
}

TEST_CASE_METHOD(prepared, "what only a kernel can see is skipped, and reported once it has run") {
  const auto attend = [&](kvcache::batch_row row) {
    kvcache::attend(context, layer, {.rows = upload(std::vector{row})}, values, output);
    context.synchronize();
  };
  CHECK_THROWS_WITH(attend({.table_row = 256, .tokens = 1, .length = 1}), ContainsSubstring("skipped a batch row"));
  CHECK_THROWS_WITH(attend({.first_token = 3, .tokens = 1, .length = 1}), ContainsSubstring("skipped a batch row"));
  CHECK_THROWS_WITH(attend({.tokens = 1, .length = 3, .retention = {.sinks = 1, .window = 1}}),
                    ContainsSubstring("needs sink_queries"));
  kvcache::gather(context, layer, id.index, {16, 17}, output, output);
  CHECK_THROWS_WITH(context.synchronize(), ContainsSubstring("no valid block"));
  CHECK(download(output) == std::vector<float>(384, 7));
  CHECK_THROWS_WITH(attend({.tokens = 1, .length = 17}), ContainsSubstring("no valid block"));

  kvcache::write(context, layer, {.slots = upload(std::vector<std::int64_t>{std::int64_t{1} << 40})}, values, values);
  must(cudaStreamSynchronize(stream()));
  CHECK_THROWS_WITH(kvcache::write(context, layer, batch, values, values), ContainsSubstring("skipped a slot"));
  CHECK_NOTHROW(attend({.tokens = 1, .length = 3}));
}

TEST_CASE_METHOD(cuda_device, "a bad slot for a staged key is refused by both back ends") {
  const kvcache::cache_config config{.model = model, .pool_bytes = 1 << 16};
  const std::vector<std::int64_t> slots{31, std::int64_t{1} << 40};
  const std::vector<float> values(64);
  const cuda_cache<kvcache::int8> on_device(config);
  kvcache::write(context, on_device.view().layer(0), {.slots = upload(slots), .groups = 2}, upload(values),
                 upload(values));
  CHECK_THROWS_WITH(context.synchronize(), ContainsSubstring("skipped a slot"));

  const kvcache::cache<kvcache::kv<kvcache::int8>> on_host(config);
  kvcache::cpu_context cpu(1);
  CHECK_THROWS_WITH(kvcache::write(cpu, on_host.view().layer(0), {.slots = slots, .groups = 2}, values, values),
                    ContainsSubstring("a slot for the staged key of token 0"));
}

TEMPLATE_TEST_CASE("CPU and CUDA write store the same bytes", "", kvcache::f32, kvcache::f16, kvcache::bf16,
                   kvcache::int8, kvcache::int4, kvcache::fp8_e4m3, kvcache::fp8_e5m2,
                   kvcache::unscaled<kvcache::fp8_e4m3>, formats::rotated<formats::q4_0>) {
  std::vector<float> values = noise(std::size_t{40} * 64, 1);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::ldexp(values[i], static_cast<int>(i / 64) * 2 - 50);
  for (std::size_t i = 0; i < 64; ++i) {
    values[i] = 0;
    values[64 + i] = 1e-42F * static_cast<float>(i);       // subnormal
    values[128 + i] = 127 - 1.5F * static_cast<float>(i);  // ties
  }
  if (!kvcache::grouped_format<TestType>) {  // whose own arithmetic may give a NaN either sign
    values[200] = NAN;
    values[300] = -INFINITY;
  }

  std::vector<std::byte> on_host(1 << 16);
  kvcache::cache_config config{
      .model = model, .memory = on_host, .block_size = 16, .layout = kvcache::block_layout::token_major};
  cuda_device device;
  kvcache::cache<kvcache::kv<TestType>> host_cache(config);
  config.memory = device.upload(on_host);
  cuda_cache<TestType> device_cache(config);
  REQUIRE((host_cache.admit(run_of(40)) && device_cache.admit(run_of(40))));

  kvcache::cpu_context cpu(1);
  kvcache::write(cpu, host_cache.view().layer(0), host_cache.prepare(), values, values);
  const auto uploaded = device.upload(values);
  kvcache::write(device.context, device_cache.view().layer(0), device.prepare(device_cache), uploaded, uploaded);
  CHECK(std::count(on_host.begin(), on_host.end(), std::byte{0}) < std::ssize(on_host) - 1000);
  CHECK((device.download(config.memory) == on_host));
}

TEMPLATE_TEST_CASE("write stores the CPU's bytes however a batch is cut and ordered", "", kvcache::int8,
                   kvcache::int4) {
  constexpr std::size_t length = 200;
  const auto width = static_cast<std::size_t>(GENERATE(40, 96, 128));
  const bool is_reversed = GENERATE(false, true);
  const std::vector<float> values = noise(length * 2 * width, 1);
  std::vector<std::byte> on_host(1 << 19);
  kvcache::cache_config config{
      .model = {.layers = 1, .query_heads = 2, .kv_heads = 2, .head_size = static_cast<int>(width)},
      .memory = on_host,
      .layout = kvcache::block_layout::head_major};
  cuda_device device;
  kvcache::cache<kvcache::kv<TestType>> host_cache(config);
  config.memory = device.upload(on_host);
  const cuda_cache<TestType> device_cache(config);
  REQUIRE(host_cache.admit(run_of(length)));
  const kvcache::batch_view batch = host_cache.prepare();
  kvcache::cpu_context cpu(1);
  kvcache::write(cpu, host_cache.view().layer(0), batch, values, values);

  for (const auto& [first, end] : {std::pair<std::size_t, std::size_t>{0, 21}, {21, 127}, {127, 128}, {128, length}}) {
    std::vector<std::int64_t> slots;
    std::vector<float> rows;
    for (std::size_t i = first; i < end; ++i) {
      const std::size_t token = is_reversed ? first + end - 1 - i : i;
      for (int group = 0; group < batch.groups; ++group)
        slots.push_back(batch.slot(static_cast<std::int64_t>(token), group));
      const auto row = std::span(values).subspan(token * 2 * width, 2 * width);
      rows.insert(rows.end(), row.begin(), row.end());
    }
    const auto uploaded = device.upload(rows);
    kvcache::write(device.context, device_cache.view().layer(0),
                   {.slots = device.upload(slots), .groups = batch.groups}, uploaded, uploaded);
  }
  CHECK((device.download(config.memory) == on_host));
}

TEMPLATE_TEST_CASE("a user's own kernel reads right values through the view", "", kvcache::f16, kvcache::int4,
                   formats::rotated<formats::q8_0>) {
  constexpr int length = 37;
  constexpr std::size_t width = 72;
  cuda_device device;
  cuda_cache<TestType> cache(
      {.model = {.layers = 2, .query_heads = 2, .kv_heads = 1, .head_size = width, .windows = {0, 20}},
       .pool_bytes = 1 << 18,
       .block_size = 16});
  const std::vector<float> keys = noise(length * width, 1);
  const std::vector<float> values = noise(length * width, 2);
  const std::vector<float> queries = noise(2 * width, 3);
  const auto id = cache.admit(run_of(length - 1)).value().id;
  const auto write = [&](const kvcache::batch_view& batch, std::size_t first) {
    kvcache::write(device.context, cache.view().layer(1), batch, device.upload(keys).subspan(first * width),
                   device.upload(values).subspan(first * width));
  };
  write(device.prepare(cache), 0);
  cache.commit(id, run_of(length - 1));
  REQUIRE(cache.reserve(id, 1));
  const kvcache::batch_view batch = device.prepare(cache);
  write(batch, length - 1);
  const auto output = poisoned(device, 2 * width);
  kvcache::detail::cuda::launch(own_attention<typename cuda_cache<TestType>::view_type>,
                                {.blocks = dim3(1, 2), .threads = 32}, device.stream(), cache.view(), 1, batch,
                                device.upload(queries).data(), output.data());

  const auto row = [](const std::vector<float>& all, int index) {
    return std::span(all).subspan(static_cast<std::size_t>(index) * width, width);
  };
  constexpr bool is_int4 = std::is_same_v<TestType, kvcache::int4>;
  std::vector<float> stored_keys = as_stored(keys, number::f16);
  if (is_int4) seal(stored_keys, 32, 16, width, number::int4);
  std::vector<double> expected;
  for (const int head : {0, 1}) {
    reference_softmax softmax;
    std::vector<std::vector<float>> stored;
    for (const int key : seen_by(length - 1, 20))
      softmax.add(row(queries, head), row(stored_keys, key),
                  stored.emplace_back(as_stored(row(values, key), is_int4 ? number::int4 : number::f16)));
    softmax.finish(expected);
  }
  CHECK(error_of(device.download(output), expected) < (kvcache::grouped_format<TestType> ? 1e-2 : 1e-5));
}

TEST_CASE_METHOD(cuda_device, "device blocks past 2^31 and 2^32 elements hold the right data") {
  constexpr std::int64_t block_elements = 16'384;
  constexpr int blocks = 262'145;
  std::span<kvcache::half> codes;
  try {
    codes = allocate<kvcache::half>(std::size_t{blocks} * block_elements);
  } catch (const kvcache::cuda_error& error) {
    SKIP(error.what());
  }
  const kvcache::plane_strides strides{.block = block_elements, .token = 64};
  const kvcache::layer_view<kvcache::kv<kvcache::f16>, kvcache::dense_table_view> layer{
      .first = {.codes = codes.data(), .width = 64, .strides = strides},
      .second = {.codes = codes.data() + block_elements / 2, .width = 64, .strides = strides},
      .table = {.blocks = upload(std::vector{0, 131'072, 262'144, blocks}), .row_size = 1, .block_size = 16},
      .blocks = blocks,
      .block_size = 16,
      .query_heads = 1,
      .kv_heads = 1,
      .space = kvcache::memory_space::device};
  const auto slots = upload(std::vector<std::int64_t>{0, std::int64_t{131'072} * 16, std::int64_t{262'144} * 16});
  const auto rows = upload(std::vector<kvcache::batch_row>{{0, 0, 1, 1}, {1, 1, 1, 1}, {2, 2, 1, 1}});
  const std::vector<float> values = as_stored(noise(192, 1), number::f16);
  const kvcache::input_tensor inputs = input(*this, values, GENERATE(number::f32, number::f16));
  const auto output = poisoned(*this, 192);
  kvcache::write(context, layer, {.slots = slots}, inputs, inputs);
  kvcache::attend(context, layer, {.rows = rows}, inputs, output);
  CHECK(download(output) == values);
  CHECK(static_cast<float>(download(codes.subspan(std::size_t{1} << 32U, 1))[0]) == values[128]);

  kvcache::attend(context, layer, {.rows = upload(std::vector<kvcache::batch_row>{{3, 0, 1, 1}})}, inputs, output);
  CHECK_THROWS_WITH(context.synchronize(), ContainsSubstring("no valid block"));
}

}  // namespace
}  // namespace test::kernel_calls_cases
