#include <optional>

#include "cuda/engine.cuh"

namespace test::devices_cases {
namespace {

TEST_CASE("a tensor, a stream, a context and a cache must all belong to the current device") {
  small_engine::engine run;
  REQUIRE(run.cache.admit(run_of(5)));
  const kvcache::batch_view batch = run.prepare(run.cache);
  const auto layer = run.cache.view().layer(0);
  REQUIRE(run.cache.admit(run_of(3, 100)));

  std::optional<on_second_device> elsewhere(std::in_place);
  cuda_device other;
  const std::span<float> foreign = other.allocate<float>(4096);
  CHECK_THROWS_WITH(run.prepare(run.cache), "the cache belongs to device 0, but device 1 is current");
  CHECK_THROWS_WITH(run.run_layers(batch), "the cuda_context belongs to device 0, but device 1 is current");
  CHECK_THROWS_WITH(kvcache::attend(other.context, layer, batch, foreign, foreign),
                    "the layer is on device 0, but device 1 is current");

  elsewhere.reset();
  CHECK_THROWS_WITH(kvcache::attend(run.context, layer, batch, run.inputs, foreign),
                    "output is on device 1, but device 0 is current");
  CHECK_THROWS_WITH(kvcache::write(run.context, layer, batch, foreign, run.inputs),
                    "the first tensor is on device 1, but device 0 is current");
  CHECK_THROWS_WITH(cuda_cache<kvcache::f16>({.model = small_engine::model, .memory = std::as_writable_bytes(foreign)}),
                    "the cache's memory is on device 1, but device 0 is current");
  CHECK_THROWS_WITH(other.prepare(run.cache), "the stream is on device 1, but the cache belongs to device 0");
  run.context.set_stream(other.stream());
  CHECK_THROWS_WITH(run.run_layers(batch), "the stream is on device 1, but the cuda_context belongs to device 0");
  run.context.set_stream(run.stream());
  CHECK(run.prepare(run.cache).tokens() == 3);
}

}  // namespace
}  // namespace test::devices_cases
