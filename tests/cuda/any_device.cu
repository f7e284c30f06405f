// Runs the cases of tests/kernels/planes.cpp on the CUDA back end, and replays their calls as a graph.

#include "cuda/cuda_device.cuh"
#include "support/any_device_pools.hpp"

namespace test {
namespace {

class any_cuda_device final : public any_device {
 public:
  kvcache::detail::any_context context() override { return device_.context; }
  [[nodiscard]] CUstream_st* stream() const override { return device_.stream(); }
  std::span<std::byte> allocate(std::size_t bytes) override { return device_.allocate<std::byte>(bytes); }
  void copy(void* to, const void* from, std::size_t bytes) override {
    must(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
    device_.context.synchronize();
  }

 private:
  cuda_device device_;
};

TEST_CASE("one graph copies the states, index entries and summaries of whichever batch is the latest") {
  using namespace kvcache;
  const model_shape model{.layer_specs = {{2, 1, 32, 0, keep_all(), -1, {8, 2, index_format::f32}, {3, 16}}}};
  const auto serve = [&](bool replays) {
    cuda_device device;
    cuda_cache<f16> cache({.model = model, .pool_bytes = 1 << 16, .limits = {.sequences = 4}, .reading = {0.5F}});
    const auto layer = cache.view().layer(0);
    const auto inputs = device.upload(noise(24 * 32, 1));
    const auto written = device.upload(noise(3 * 12, 2));
    const auto found = device.upload(std::vector<float>(3 * 12));
    const auto run = [&](const batch_view& batch) {
      write(device.context, layer, batch, inputs, inputs);
      write_index(device.context, layer, batch, inputs);
      read_state(device.context, layer.recurrent, batch, std::as_writable_bytes(found));
      write_state(device.context, layer.recurrent, batch, std::as_bytes(written));
    };
    const captured graph(device.stream(), [&] { run(cache.padded_batch(3, 24)); });

    std::vector<float> states;
    const auto step = [&] {
      const batch_view batch = device.prepare(cache);
      replays ? graph.replay() : run(batch);
      const std::vector<float> before = device.download(found.first(12 * cache.plan().rows.size()));
      states.insert(states.end(), before.begin(), before.end());
    };
    const sequence_id first = cache.admit(run_of(13)).value().id;
    const sequence_id second = cache.admit(run_of(3, 100)).value().id;
    step();
    REQUIRE(cache.reserve(second, 1));
    step();
    REQUIRE(cache.reserve(first, 7));
    step();

    const auto entries = device.allocate<float>(10 * 8);
    gather_index(device.context, layer, first.index, {0, 10}, entries);
    std::byte* const summary = layer.summaries.at(cache.table(0).entry(first.index, 0).block, 0, 0);
    return std::tuple(states, device.download(entries),
                      device.download(std::span(summary, static_cast<std::size_t>(layer.summaries.bytes))));
  };
  const auto replayed = serve(true);
  CHECK((replayed == serve(false)));

  const std::vector<float> written = noise(3 * 12, 2);
  std::vector<float> expected(24);  // two new sequences, and then what was written for the second and the first
  expected.insert(expected.end(), &written[12], &written[24]);
  expected.insert(expected.end(), written.begin(), written.begin() + 12);
  CHECK(std::get<0>(replayed) == expected);
}

}  // namespace

std::unique_ptr<any_device> make_any_device() { return std::make_unique<any_cuda_device>(); }

const std::vector<kvcache::pool_type>& device_pools() {
  static const std::vector<kvcache::pool_type> types = pools_on<kvcache::cuda_backend>();
  return types;
}

}  // namespace test
