#include <future>
#include <kvcache/conformance/backend.hpp>

#include "cuda/engine.cuh"

namespace test::stream_order_cases {
namespace {

using namespace small_engine;

TEST_CASE_METHOD(cuda_device, "the CUDA back end conforms") {
  CHECK_NOTHROW(
      kvcache::conformance::check_backend<kvcache::cuda_backend>([](void* to, const void* from, std::size_t bytes) {
        must(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
        must(cudaDeviceSynchronize());
      }));
}

TEST_CASE("a captured step replays rightly as sequences come and go") {
  engine direct;
  const std::vector<float> expected = direct.serve([&](const kvcache::batch_view& batch) { direct.run_layers(batch); });

  engine run;
  const captured step(run.stream(), [&] { run.run_layers(run.cache.padded_batch(6, max_tokens)); });
  const std::vector<float> found = run.serve([&](const kvcache::batch_view& /*batch*/) { step.replay(); });

  CHECK(std::count(expected.begin(), expected.end(), 0.0F) < std::ssize(expected) / 10);
  CHECK(found == expected);
}

TEST_CASE_METHOD(engine, "prepare refuses to be captured, and keeps its reservations") {
  REQUIRE(cache.admit(run_of(5)));
  const captured nothing(stream(),
                         [&] { CHECK_THROWS_WITH(prepare(cache), ContainsSubstring("prepare cannot be captured")); });
  CHECK(prepare(cache).tokens() == 5);
  CHECK_THROWS_WITH(cache.padded_batch(9, 9), "a padded batch's rows (9) must be between 0 and 8");
}

TEST_CASE_METHOD(cuda_device, "the host may run hundreds of steps ahead of the device") {
  constexpr int steps = 200;
  cuda_cache<kvcache::f32> cache(
      {.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 4}, .pool_bytes = 1 << 16});
  const std::vector<float> expected = noise(std::size_t{4} * steps, 1);
  const std::span<float> values = upload(expected);
  auto id = cache.admit({}).value().id;
  for (int step = 0; step < steps; ++step) {
    // A fork makes every step copy a block as well.
    const auto parent = std::exchange(id, cache.fork(id).value());
    REQUIRE(cache.reserve(id, 1));
    const auto token = values.subspan(4 * static_cast<std::size_t>(step), 4);
    kvcache::write(context, cache.view().layer(0), prepare(cache), token, token);
    cache.commit(id, {&step, 1});
    cache.release(parent);
  }
  const std::span<float> found = allocate<float>(expected.size());
  kvcache::gather(context, cache.view().layer(0), id.index, {0, steps}, found, allocate<float>(expected.size()));
  CHECK(cache.statistics().copied_blocks > steps / 2);
  CHECK(download(found) == expected);
}

TEST_CASE_METHOD(cuda_device, "a plan larger than the staging memory arrives whole") {
  constexpr int length = 400'000;
  cuda_cache<kvcache::f16> cache({.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 1},
                                  .pool_bytes = std::size_t{4} * length,
                                  .limits = {.sequences = 1}});
  REQUIRE(cache.admit(run_of(length)));
  const kvcache::batch_view batch = prepare(cache);
  CHECK((download(std::span(const_cast<std::int64_t*>(batch.slots.data()), length)) == cache.plan().slots));
}

/// Decodes under a budget, where only the third block has keys that the queries find.
struct budgeted : cuda_device {
  cuda_cache<kvcache::f16, kvcache::budget<>> cache{
      {.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 64},
       .pool_bytes = 1 << 16,
       .block_size = 4,
       .limits = {.sequences = 2, .rewind = 0}},
      kvcache::budget<>({.tokens = 20, .sinks = 1, .recent = 4})};
  kvcache::sequence_id id = cache.admit({}).value().id;
  std::span<float> ones = upload(std::vector<float>(128, 1));
  std::span<float> zeros = upload(std::vector<float>(128));
  std::span<float> keys = allocate<float>(128);
  std::span<float> output = allocate<float>(128);

  void run_layer(const kvcache::batch_view& batch) {
    kvcache::write(context, cache.view().layer(0), batch, keys, keys);
    kvcache::attend(context, cache.view().layer(0), batch, ones, output);
  }

  void decode_to(int length, const auto& run_step) {
    for (auto position = static_cast<int>(cache.length(id)); position < length; ++position) {
      REQUIRE(cache.reserve(id, 1));
      must(cudaMemcpyAsync(keys.data(), (position / 4 == 2 ? ones : zeros).data(), keys.size_bytes(), cudaMemcpyDefault,
                           stream()));
      run_step(prepare(cache));
      cache.commit(id, {&position, 1});
    }
  }
};

TEST_CASE_METHOD(budgeted, "a captured step reports attention to a budget, which uses it when it arrives") {
  const captured step(stream(), [&] { run_layer(cache.padded_batch(2, 2)); });
  const int steps_ahead = GENERATE(1, 7);
  decode_to(60, [&](const kvcache::batch_view& /*batch*/) {
    step.replay();
    if (static_cast<int>(cache.length(id)) % steps_ahead == 0) context.synchronize();
  });
  context.synchronize();
  CHECK(cache.table().entry(id.index, find_entry(cache.table(), id.index, 8, 4)).first_position == 8);
}

TEST_CASE_METHOD(budgeted, "steps leave another thread's capture intact") {
  const auto run_step = [&](const kvcache::batch_view& batch) { run_layer(batch); };
  decode_to(24, run_step);  // loads the kernels
  engine other;
  REQUIRE(other.cache.admit(run_of(20)));
  other.run_layers(other.prepare(other.cache));
  const std::vector<float> expected = other.download(other.outputs);

  const captured step(other.stream(), [&] {
    other.run_layers(other.cache.padded_batch(1, 20));
    std::async(std::launch::async, [&] {
      decode_to(100, run_step);  // more than once around the staging memory
      context.synchronize();
    }).get();
  });
  must(cudaMemsetAsync(other.outputs.data(), 0, other.outputs.size_bytes(), other.stream()));
  step.replay();
  CHECK(other.download(other.outputs) == expected);
}

TEST_CASE_METHOD(budgeted, "a steady step under a budget neither allocates nor waits") {
  skip_on_a_gpu();
  const auto run_step = [&](const kvcache::batch_view& batch) { run_layer(batch); };
  decode_to(24, run_step);
  context.synchronize();
  const emulator::counts before = emulator::counted();
  decode_to(44, run_step);
  CHECK(emulator::counted() == before);
}

TEST_CASE_METHOD(engine, "a step neither allocates nor waits") {
  skip_on_a_gpu();
  const emulator::counts before = emulator::counted();
  const auto id = cache.admit(run_of(21)).value().id;
  for (int step = 0; step < 4; ++step) {
    run_layers(prepare(cache));
    commit_all();
    REQUIRE(cache.reserve(cache.fork(id).value(), 1));
  }
  CHECK(emulator::counted() == before);
}

TEST_CASE("code compiled for a GPU before sm_80 takes the general kernel") {
  skip_on_a_gpu();
  const auto output_for = [](int version) {
    engine run;
    REQUIRE(run.cache.admit(run_of(20)));
    const int usual = std::exchange(emulator::settings().ptx_version, version);
    run.run_layers(run.prepare(run.cache));
    emulator::settings().ptx_version = usual;
    return run.download(run.outputs);
  };
  const double difference = error_of(output_for(80), converted<double>(output_for(75)));
  CHECK((1e-5 < difference && difference < 1e-3));
}

}  // namespace
}  // namespace test::stream_order_cases
